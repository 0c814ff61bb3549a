#pragma once

namespace moesaic::ptx {

inline constexpr unsigned kWholeWarp = 0xFFFFFFFF;

__device__ __forceinline__ int lane() { return static_cast<int>(threadIdx.x % 32); }

/// Lane 0's value. The compiler then knows that all lanes agree, and keeps what follows from it in uniform registers.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

__device__ __forceinline__ int warp() { return uniform(static_cast<int>(threadIdx.x / 32)); }

/// True in one lane, always the same. The compiler knows that no other follows, which it does not for `lane() == 0`.
__device__ __forceinline__ bool is_elected() {
  int elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

/// Keeps what is computed from `value` out of the enclosing loops' preambles, where it would hold registers.
__device__ __forceinline__ int not_hoisted(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

/// Unlike __syncthreads, warps may come to this from different places.
__device__ __forceinline__ void sync_block() { asm volatile("barrier.sync 1;" ::: "memory"); }

/// Lets the next kernel in the stream start its own prologue.
__device__ __forceinline__ void allow_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }

/// Global memory may be touched only after this.
__device__ __forceinline__ void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace moesaic::ptx
