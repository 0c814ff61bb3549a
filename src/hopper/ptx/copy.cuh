#pragma once

#include <cstdint>

#include "hopper/ptx/barrier.cuh"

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

__device__ __forceinline__ void prefetch_to_l2(const void* source, std::uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes) : "memory");
}

__device__ __forceinline__ void wait_for_async_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace moesaic::ptx
