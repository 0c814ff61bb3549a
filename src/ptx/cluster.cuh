#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "ptx/barrier.cuh"
#include "ptx/grid.cuh"

/// For clusters of two blocks. Addresses are this block's own, and stand for the same place in the other.
namespace moesaic::ptx {

__device__ __forceinline__ int cluster_rank() { return static_cast<int>(cuda::ptx::get_sreg_cluster_ctarank()); }

/// Every thread of the cluster calls this. Barriers that were initialised before it can be used from afar after it.
__device__ __forceinline__ void sync_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::
                   : "memory");
}

/// The same before a block exits: whatever it has sent to the other has then arrived.
__device__ __forceinline__ void leave_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

__device__ __forceinline__ std::uint32_t address_in(int rank, const void* pointer) {
  std::uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

/// For one thread. Releases this block's shared memory alone, and to bulk copies too: a release of all memory would
/// wait for global stores.
__device__ __forceinline__ void arrive_in_other(Barrier& barrier) {
  asm volatile(
      "fence.release.sync_restrict::shared::cta.cluster;"
      "fence.proxy.async::generic.release.sync_restrict::shared::cta.cluster;"
      "mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [%0];" ::"r"(address_in(cluster_rank() ^ 1, &barrier))
      : "memory");
}

/// One word or two. The barrier there must expect their bytes.
template <class... Words>
__device__ __forceinline__ void send_to(int rank, void* place, Barrier& barrier, Words... words) {
  const auto at = [&]<class T>(T* own) { return static_cast<T*>(__cluster_map_shared_rank(own, rank)); };
  if constexpr (sizeof...(words) == 1) {
    cuda::ptx::st_async(at(static_cast<std::uint32_t*>(place)), words..., at(&barrier.state));
  } else {
    const std::uint32_t all[] = {words...};
    cuda::ptx::st_async(at(static_cast<std::uint32_t*>(place)), all, at(&barrier.state));
  }
}

/// `copy_bulk` into both blocks, for one read of L2. The other has released the target with `arrive_in_other`.
__device__ __forceinline__ void copy_bulk_to_both(void* target, const void* source, std::uint32_t bytes,
                                                  Barrier& barrier, std::uint64_t policy) {
  asm volatile(
      "fence.proxy.async::generic.acquire.sync_restrict::shared::cluster.cluster;"
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4, %5;" ::"r"(shared_address(target)),
      "l"(source), "r"(bytes), "r"(shared_address(&barrier)), "h"(std::uint16_t{3}), "l"(policy)
      : "memory");
}

}  // namespace moesaic::ptx
