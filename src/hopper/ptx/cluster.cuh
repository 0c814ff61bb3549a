#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "hopper/ptx/barrier.cuh"

/// For clusters of two blocks. Addresses are this block's own, and stand for the same place in the other.
namespace moesaic::ptx {

__device__ __forceinline__ int cluster_rank() { return static_cast<int>(cuda::ptx::get_sreg_cluster_ctarank()); }

/// Every thread of the cluster calls this. Barriers that were initialised before it can be used from afar after it.
__device__ __forceinline__ void sync_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::
                   : "memory");
}

__device__ __forceinline__ std::uint32_t address_in(int rank, const void* pointer) {
  std::uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

__device__ __forceinline__ void arrive_in(int rank, Barrier& barrier, bool wanted) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0];}" ::"r"(
                   address_in(wanted ? rank : 0, &barrier)),
               "r"(int{wanted})
               : "memory");
}

/// The barrier there must expect four bytes.
__device__ __forceinline__ void send_to(int rank, std::uint32_t& place, std::uint32_t value, Barrier& barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(address_in(rank, &place)),
      "r"(value), "r"(address_in(rank, &barrier))
      : "memory");
}

/// `copy_bulk` into both blocks, for one read of L2.
__device__ __forceinline__ void copy_bulk_to_both(void* target, const void* source, std::uint32_t bytes,
                                                  Barrier& barrier, std::uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4, %5;" ::"r"(shared_address(target)),
      "l"(source), "r"(bytes), "r"(shared_address(&barrier)), "h"(std::uint16_t{3}), "l"(policy)
      : "memory");
}

}  // namespace moesaic::ptx
