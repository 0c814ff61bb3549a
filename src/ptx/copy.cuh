#pragma once

#include <cstdint>

#include "ptx/barrier.cuh"

namespace moesaic::ptx {

/// An L2 policy for data that is read once (`streaming`) or again soon.
__device__ __forceinline__ std::uint64_t cache_policy(bool streaming) {
  std::uint64_t first;
  std::uint64_t normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  return streaming ? first : normal;
}

/// Global to shared. Addresses and `bytes` are multiples of 16; the barrier must expect those bytes.
__device__ __forceinline__ void copy_bulk(void* target, const void* source, std::uint32_t bytes, Barrier& barrier,
                                          std::uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(shared_address(target)),
      "l"(source), "r"(bytes), "r"(shared_address(&barrier)), "l"(policy)
      : "memory");
}

/// Global to shared: 16 bytes, or 16 zeros if not `present`.
__device__ __forceinline__ void copy_async_16(void* target, const void* source, bool present = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)), "l"(source),
               "r"(present ? 16 : 0)
               : "memory");
}

__device__ __forceinline__ void copy_async_4(void* target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(target)), "l"(source) : "memory");
}

/// Who may poll the memory of an access. Each 32-bit word then arrives whole.
enum class Seen { later, in_gpu, in_system };

/// As a C++ condition, `wanted` would be a branch.
template <Seen kSeen>
__device__ __forceinline__ void load_if(bool wanted, uint4& bits, const void* source) {
#define MOESAIC_LOAD_IF(scope)                                                                                       \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.relaxed." scope ".global.v4.u32 {%0, %1, %2, %3}, [%4];}" \
               : "+r"(bits.x), "+r"(bits.y), "+r"(bits.z), "+r"(bits.w)                                              \
               : "l"(__cvta_generic_to_global(source)), "r"(int{wanted})                                             \
               : "memory")
  if constexpr (kSeen == Seen::in_system) {
    MOESAIC_LOAD_IF("sys");
  } else {
    MOESAIC_LOAD_IF("gpu");
  }
#undef MOESAIC_LOAD_IF
}

/// Of one, two or four words.
template <Seen kSeen, class Bits>
__device__ __forceinline__ void store(void* target, Bits bits) {
#define MOESAIC_STORE(scope)                                                                                   \
  if constexpr (const auto address = __cvta_generic_to_global(target); sizeof(Bits) == 4) {                    \
    asm volatile("st.relaxed." scope ".global.u32 [%0], %1;" ::"l"(address), "r"(bits) : "memory");            \
  } else if constexpr (sizeof(Bits) == 8) {                                                                    \
    asm volatile("st.relaxed." scope ".global.v2.u32 [%0], {%1, %2};" ::"l"(address), "r"(bits.x), "r"(bits.y) \
                 : "memory");                                                                                  \
  } else {                                                                                                     \
    asm volatile("st.relaxed." scope ".global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(bits.x),     \
                 "r"(bits.y), "r"(bits.z), "r"(bits.w)                                                         \
                 : "memory");                                                                                  \
  }
  if constexpr (kSeen == Seen::later) {
    *static_cast<Bits*>(target) = bits;
  } else if constexpr (kSeen == Seen::in_gpu) {
    MOESAIC_STORE("gpu")
  } else {
    MOESAIC_STORE("sys")
  }
#undef MOESAIC_STORE
}

__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

/// Into L2. The address and `bytes` are multiples of 16.
__device__ __forceinline__ void prefetch_bulk(const void* address, std::uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(address)), "r"(bytes));
}

/// Lets L2 drop 128 aligned bytes without writing them back. They are undefined afterwards.
__device__ __forceinline__ void discard_line(const void* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(__cvta_generic_to_global(line)) : "memory");
}

__device__ __forceinline__ void wait_for_async_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace moesaic::ptx
