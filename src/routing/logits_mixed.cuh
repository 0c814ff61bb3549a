#pragma once

#include <cstdint>

#include "ptx/grid.cuh"
#include "routing/logits_call.hpp"
#include "routing/prefetch.cuh"
#include "routing/warp_route.cuh"

/// Logits from weights of another type than x, in float32 on the ordinary cores. A warp computes a small tile; each
/// lane sums its own channels in ascending order whatever the tile is, so here too bits do not depend on the batch.
namespace moesaic::routing::gpu::mixed {

inline constexpr int kWarps = 4;
inline constexpr int kRun = 8;  ///< channels that a lane reads at once

/// Loading is apart from widening, so that loads need not wait for each other.
struct Packed {
  uint4 low;
  uint4 high;

  static __device__ __forceinline__ Packed load(Row row, int run) {
    const auto* const vectors = reinterpret_cast<const uint4*>(row.data);
    const bool wide = row.dtype == DType::fp32;
    return {vectors[wide ? 2 * run : run], wide ? vectors[2 * run + 1] : uint4{}};
  }

  __device__ __forceinline__ void widen(DType dtype, float (&values)[kRun]) const {
    const std::uint32_t words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const auto half = static_cast<std::uint16_t>(words[i / 2] >> i % 2 * 16);
      const float narrow = dtype == DType::bf16 ? from_bf16(half) : from_fp16(half);
      values[i] = dtype == DType::fp32 ? float_from_bits(words[i]) : narrow;
    }
  }
};

/// The grid is (kWarps tiles of outputs, tile of tokens).
template <DType kType, int kTokens, int kOutputs>
__global__ __launch_bounds__(kWarps* kLanes) void kernel(const __grid_constant__ LogitsCall call) {
  ptx::allow_next_kernel();
  const int first_output = (static_cast<int>(blockIdx.x) * kWarps + ptx::warp()) * kOutputs;
  const int first_token = static_cast<int>(blockIdx.y) * kTokens;
  Row weight_rows[kOutputs];
#pragma unroll
  for (int o = 0; o < kOutputs; ++o) {
    weight_rows[o] = call.weights_of(min(first_output + o, call.outputs() - 1));
    if (first_token == 0 && ptx::lane() == 0) {
      ptx::prefetch_bulk(weight_rows[o].data, call.hidden * size_of(weight_rows[o].dtype));
    }
  }
  ptx::wait_for_previous_kernel();

  float sums[kTokens][kOutputs] = {};
#pragma unroll(kTokens == 1 ? 8 : 1)
  for (int run = ptx::lane(); run < call.hidden / kRun; run += kLanes) {
    float weights[kOutputs][kRun];
#pragma unroll
    for (int o = 0; o < kOutputs; ++o) Packed::load(weight_rows[o], run).widen(weight_rows[o].dtype, weights[o]);
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      float x[kRun];
      Packed::load({Row::of(call.x, min(first_token + t, call.tokens - 1)).data, kType}, run).widen(kType, x);
#pragma unroll
      for (int i = 0; i < kRun * kOutputs; ++i) {
        float& sum = sums[t][i % kOutputs];
        sum = fmaf(x[i / kOutputs], weights[i % kOutputs][i / kOutputs], sum);
      }
    }
  }

  static_assert(kTokens * kOutputs <= kLanes, "each lane stores at most one output");
  float own = 0.0F;
#pragma unroll
  for (int i = 0; i < kTokens * kOutputs; ++i) {
    const float total = warp::sum(sums[i / kOutputs][i % kOutputs]);
    if (ptx::lane() == i) own = total;
  }
  const int token = first_token + ptx::lane() / kOutputs;
  const int output = first_output + ptx::lane() % kOutputs;
  if (token < min(first_token + kTokens, call.tokens) && output < call.outputs()) {
    call.store(token, output, own + call.bias_of(output));
  }
}

}  // namespace moesaic::routing::gpu::mixed
