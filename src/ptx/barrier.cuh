#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "ptx/grid.cuh"

namespace moesaic::ptx {

__device__ __forceinline__ std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

/// One lane arrives for its warp. racecheck cannot follow that, so in a build for it every lane does.
#ifdef MOESAIC_RACECHECK
inline constexpr bool kEveryLaneArrives = true;
#else
inline constexpr bool kEveryLaneArrives = false;
#endif

/// An mbarrier in shared memory.
struct Barrier {
  std::uint64_t state;

  __device__ void init(std::uint32_t arrivals) { cuda::ptx::mbarrier_init(&state, arrivals); }
  __device__ void init_for_warps(std::uint32_t warps) { init(kEveryLaneArrives ? 32 * warps : warps); }
  __device__ void arrive() { cuda::ptx::mbarrier_arrive(&state); }

  /// One arrival for everything that the warp has done so far.
  __device__ void arrive_as_warp() {
    __syncwarp();
    if (kEveryLaneArrives || threadIdx.x % 32 == 0) arrive();
  }

  __device__ void arrive_expecting(std::uint32_t bytes) {
    cuda::ptx::mbarrier_arrive_expect_tx(cuda::ptx::sem_release, cuda::ptx::scope_cta, cuda::ptx::space_shared, &state,
                                         bytes);
  }

  /// Arrives once this thread's earlier `copy_async` calls have landed.
  __device__ void arrive_after_copies() { cuda::ptx::cp_async_mbarrier_arrive_noinc(&state); }

  /// The whole warp calls this, and gets one answer.
  [[nodiscard]] __device__ bool completes_within(std::uint32_t parity, std::uint32_t nanoseconds) {
    return __all_sync(kWholeWarp, cuda::ptx::mbarrier_try_wait_parity(&state, parity, nanoseconds));
  }

  /// Returns once the phase of that parity is complete. A new barrier counts parity 1 as complete.
  __device__ void wait(std::uint32_t parity) {
    // As a C++ loop, or with a parity that lanes seem to differ on, all code after this would look divergent.
    asm volatile(
        "{.reg .pred done; retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra retry;}" ::"r"(
            shared_address(&state)),
        "r"(parity)
        : "memory");
  }

  /// The same where the cluster's other block arrives too, or copies. It orders shared memory alone, which is free.
  __device__ void wait_in_cluster(std::uint32_t parity) {
    asm volatile(
        "{.reg .pred done; retry: mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64 done, [%0], %1;"
        "@!done bra retry; fence.acquire.sync_restrict::shared::cluster.cluster;}" ::"r"(shared_address(&state)),
        "r"(parity)
        : "memory");
  }

  /// Waits for both in the time of one.
  __device__ void wait_with(Barrier& other, std::uint32_t parity) {
    asm volatile(
        "{.reg .pred one, two; retry: mbarrier.try_wait.parity.shared::cta.b64 one, [%0], %2;"
        "mbarrier.try_wait.parity.shared::cta.b64 two, [%1], %2; and.pred one, one, two; @!one bra retry;}" ::"r"(
            shared_address(&state)),
        "r"(shared_address(&other.state)), "r"(parity)
        : "memory");
  }
};

/// A place in a ring of barriers.
struct RingPlace {
  int stage = 0;
  std::uint32_t parity = 0;

  /// Returns whether a new lap begins.
  __device__ bool advance(int stages) {
    if (++stage != stages) return false;
    stage = 0;
    parity ^= 1;
    return true;
  }
};

/// Orders ordinary accesses to shared memory with those of wgmma and bulk copies.
__device__ __forceinline__ void fence_shared_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
__device__ __forceinline__ void fence_shared_proxy_if(bool wanted) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p fence.proxy.async.shared::cta;}" ::"r"(int{wanted}) : "memory");
}
__device__ __forceinline__ void fence_global_proxy() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

/// ptxas shares an addition among the lanes, and so waits for its answer at once. It leaves a wrapping increment alone.
__device__ __forceinline__ std::uint32_t fetch_and_increment(std::uint32_t* counter) {
  std::uint32_t before;
  asm volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], 0xFFFFFFFE;"
               : "=r"(before)
               : "l"(__cvta_generic_to_global(counter))
               : "memory");
  return before;
}

/// How many of the grid's blocks came before this one, whose writes it then sees. The last leaves the counter at zero.
__device__ __forceinline__ std::uint32_t count_block(std::uint32_t* counter) {
  std::uint32_t before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(__cvta_generic_to_global(counter)), "r"(gridDim.x - 1)
               : "memory");
  return before;
}

/// Adds one, with release semantics across the device. Unlike an atomic, it does not wait for an answer.
__device__ __forceinline__ void count_after_writes(int* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(__cvta_generic_to_global(counter)) : "memory");
}

/// Spins until each lane's counter reaches `count`, and then sees the writes that were counted. The whole warp calls
/// this.
__device__ __forceinline__ void wait_for_count(const int* counter, int count) {
  asm volatile(
      "{.reg .pred early; .reg .s32 seen; retry: ld.acquire.gpu.global.s32 seen, [%0];"
      "setp.lt.s32 early, seen, %1; vote.sync.any.pred early, early, 0xFFFFFFFF; @early bra.uni retry;}" ::"l"(
          __cvta_generic_to_global(counter)),
      "r"(count)
      : "memory");
}

}  // namespace moesaic::ptx
