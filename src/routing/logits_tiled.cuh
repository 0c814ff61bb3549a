#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <cuda/ptx>

#include "formats/codec/panel.hpp"
#include "ptx/barrier.cuh"
#include "ptx/grid.cuh"
#include "ptx/wgmma.cuh"
#include "routing/lane_map.hpp"
#include "routing/logits_plan.hpp"

/// Logits for many tokens. One thread feeds a ring of stages with tensor copies, and each warpgroup multiplies 64
/// tokens by the tile's rows of the weight.
namespace moesaic::routing::gpu::tiled {

inline constexpr int kDepth = 64;  ///< channels in a stage: one swizzled row
inline constexpr int kRowBytes = 128;
using codec::kSwizzleBytes;
inline constexpr int kWarpgroupTokens = 64;
inline constexpr int kWarpTokens = 16;

/// Rows past a matrix's end, and channels past a row's, arrive as zeros.
struct Maps {
  CUtensorMap x;
  CUtensorMap weight;
  CUtensorMap shared_gate;
};

template <int kTokens, int kOutputs>
struct Shared {
  struct Stage {
    char x[kTokens * kRowBytes];
    char weights[kOutputs * kRowBytes];
  };

  static constexpr int kConsumerWarps = kTokens / kWarpTokens;
  static constexpr int kThreads = (kConsumerWarps + 1) * kLanes;
  /// Blocks of one warpgroup share an SM in twos.
  static constexpr int kStages = kTokens / kWarpgroupTokens * 100 * 1024 / sizeof(Stage);

  Stage stages[kStages];
  float bias[kOutputs];
  ptx::Barrier full[kStages];
  ptx::Barrier empty[kStages];
};

__device__ __forceinline__ void load_box(void* target, const CUtensorMap& map, int channel, int row,
                                         ptx::Barrier& barrier) {
  const std::int32_t corner[] = {channel, row};
  cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_cluster, cuda::ptx::space_global, target, &map, corner,
                                  &barrier.state);
}

template <DType kType, int kTokens, int kOutputs>
__device__ __forceinline__ void multiply(Shared<kTokens, kOutputs>& shared, int hidden, float (&totals)[kOutputs / 2]) {
  const int x_offset = ptx::warp() / 4 * kWarpgroupTokens * kRowBytes;
  constexpr int kStages = Shared<kTokens, kOutputs>::kStages;
  ptx::RingPlace place;
  float sums[kOutputs / 2] = {};
#pragma unroll 1
  for (int start = 0; start < hidden; start += kSegment) {
#pragma unroll 1
    for (int channel = start; channel < min(start + kSegment, hidden); channel += kDepth, place.advance(kStages)) {
      const ptx::Matrix x(shared.stages[place.stage].x + x_offset);
      const ptx::Matrix weights(shared.stages[place.stage].weights);
      shared.full[place.stage].wait(place.parity);
      ptx::pin<kOutputs / 2>(sums);
      ptx::wgmma_fence();
#pragma unroll
      for (int offset = 0; offset < kRowBytes; offset += 32) {
        const bool add = offset > 0 || channel > start;
        ptx::Wgmma<kOutputs>::template run<kType>(sums, x.plus(offset), weights.plus(offset), add);
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>();
      ptx::pin<kOutputs / 2>(sums);
      shared.empty[place.stage].arrive_as_warp();
    }
#pragma unroll
    for (int i = 0; i < kOutputs / 2; ++i) totals[i] += sums[i];
  }
}

/// A thread holds two neighbouring outputs out of every eight, for two tokens that are eight apart.
template <int kOutputs>
__device__ __forceinline__ void store_logits(const LogitsCall& call, std::int64_t token, int first_output,
                                             const float* bias, const float* totals) {
  float* const logits = call.logits + token * call.experts + first_output;
  const int outputs = call.experts - first_output;
#pragma unroll
  for (int i = 0; i < kOutputs / 8; ++i) {
    const int column = 8 * i + ptx::lane() % 4 * 2;
    const float2 pair{totals[4 * i] + bias[column], totals[4 * i + 1] + bias[column + 1]};
    if (call.experts % 2 == 0) {
      if (column < outputs) *reinterpret_cast<float2*>(logits + column) = pair;
    } else {
      if (column < outputs) logits[column] = pair.x;
      if (column + 1 < outputs) logits[column + 1] = pair.y;
    }
  }
}

/// The grid is (tile of outputs, tile of tokens), so that blocks that read the same tokens run together.
template <DType kType, int kTokens, int kOutputs>
__global__ __launch_bounds__(Shared<kTokens, kOutputs>::kThreads) void kernel(const __grid_constant__ Maps maps,
                                                                              const __grid_constant__ LogitsCall call) {
  using Memory = Shared<kTokens, kOutputs>;
  extern __shared__ char unaligned[];
  auto& shared = *reinterpret_cast<Memory*>(unaligned + (0 - ptx::shared_address(unaligned)) % kSwizzleBytes);
  ptx::allow_next_kernel();

  const int thread = static_cast<int>(threadIdx.x);
  const int first_token = static_cast<int>(blockIdx.y) * kTokens;
  const int first_output = static_cast<int>(blockIdx.x) * kOutputs;
  const bool is_shared_gate = first_output >= call.experts;
  if (thread < Memory::kStages) {
    shared.full[thread].init(1);
    shared.empty[thread].init_for_warps(Memory::kConsumerWarps);
    ptx::fence_shared_proxy();
  }
  ptx::wait_for_previous_kernel();
  if (thread < kOutputs) shared.bias[thread] = call.bias_of(first_output + thread);
  __syncthreads();

  if (ptx::warp() == Memory::kConsumerWarps) {
    if (ptx::lane() != 0) return;
    const CUtensorMap& weights = is_shared_gate ? maps.shared_gate : maps.weight;
    ptx::RingPlace place{.parity = 1};
    for (int channel = 0; channel < call.hidden; channel += kDepth, place.advance(Memory::kStages)) {
      typename Memory::Stage& stage = shared.stages[place.stage];
      ptx::Barrier& full = shared.full[place.stage];
      shared.empty[place.stage].wait(place.parity);
      full.arrive_expecting(sizeof(stage));
      load_box(stage.x, maps.x, channel, first_token, full);
      load_box(stage.weights, weights, channel, is_shared_gate ? 0 : first_output, full);
    }
    return;
  }

  float totals[kOutputs / 2] = {};
  multiply<kType>(shared, call.hidden, totals);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = first_token + thread / kLanes * kWarpTokens + ptx::lane() / 4 + 8 * half;
    if (token >= call.tokens) continue;
    if (!is_shared_gate) {
      store_logits<kOutputs>(call, token, first_output, shared.bias, totals + 2 * half);
    } else if (ptx::lane() % 4 == 0) {
      call.store(token, call.experts, totals[2 * half]);
    }
  }
}

}  // namespace moesaic::routing::gpu::tiled
