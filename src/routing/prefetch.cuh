#pragma once

#include <cstdint>

#include "moesaic/tensor.hpp"
#include "ptx/copy.cuh"

/// A prefetch into L2 reads nothing that the kernel sees, so it may come before the wait for the previous kernel.
namespace moesaic::routing {

/// A whole warp calls this, for 32-bit words that may be null.
__device__ __forceinline__ void prefetch_words(const void* words, int count, int lane, std::int64_t stride = 1) {
  constexpr int kPerSector = 8;
#pragma unroll 1
  for (int i = lane * kPerSector; i < count && words != nullptr; i += 32 * kPerSector) {
    ptx::prefetch_to_l2(static_cast<const std::int32_t*>(words) + i * stride);
  }
}

/// Does nothing if the vector is absent.
__device__ __forceinline__ void prefetch_element(const Tensor& vector, int index) {
  if (vector.data == nullptr) return;
  const auto element = static_cast<std::int64_t>(size_of(vector.dtype));
  ptx::prefetch_to_l2(static_cast<const char*>(vector.data) + index * vector.strides[0] * element);
}

}  // namespace moesaic::routing
