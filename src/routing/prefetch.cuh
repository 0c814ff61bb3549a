#pragma once

#include <cstdint>

#include "moesaic/tensor.hpp"

/// A prefetch into L2 reads nothing that the kernel sees, so it may come before the wait for the previous kernel.
namespace moesaic::routing {

/// The address and `bytes` are multiples of 16.
__device__ __forceinline__ void prefetch_bytes(const void* address, std::uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

__device__ __forceinline__ void prefetch_sector(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// A whole warp calls this, for 32-bit words that may be null.
__device__ __forceinline__ void prefetch_words(const void* words, int count, int lane, std::int64_t stride = 1) {
  constexpr int kPerSector = 8;
#pragma unroll 1
  for (int i = lane * kPerSector; i < count && words != nullptr; i += 32 * kPerSector) {
    prefetch_sector(static_cast<const std::int32_t*>(words) + i * stride);
  }
}

/// Does nothing if the vector is absent.
__device__ __forceinline__ void prefetch_element(const Tensor& vector, int index) {
  if (vector.data == nullptr) return;
  const auto element = static_cast<std::int64_t>(size_of(vector.dtype));
  prefetch_sector(static_cast<const char*>(vector.data) + index * vector.strides[0] * element);
}

}  // namespace moesaic::routing
