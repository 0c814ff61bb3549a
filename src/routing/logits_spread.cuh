#pragma once

#include <cstddef>
#include <cstdint>

#include "formats/codec/panel.hpp"
#include "ptx/barrier.cuh"
#include "ptx/cluster.cuh"
#include "ptx/copy.cuh"
#include "ptx/grid.cuh"
#include "ptx/mma.cuh"
#include "routing/lane_map.hpp"
#include "routing/logits_plan.hpp"
#include "routing/prefetch.cuh"

/// Logits for few tokens, where only latency counts. Every segment of a tile is multiplied at once, each by one warp
/// of a cluster, and sent to the block that adds up that token: token t belongs to block t mod 8.
namespace moesaic::routing::gpu::spread {

inline constexpr int kElementBytes = 2;
inline constexpr int kChunkBytes = 16;
inline constexpr int kSegmentBytes = kSegment * kElementBytes;
/// One more chunk moves each row to other banks.
inline constexpr int kPitch = kSegmentBytes + kChunkBytes;
using codec::kStepBytes;
inline constexpr int kSteps = kSegmentBytes / kStepBytes;
inline constexpr int kTokensPerMma = 8;
static_assert(kTokensPerMma == Spread::kCluster, "column j of every product goes to block j");

/// A warp stages its segment of the weights' rows, and then of the tokens'.
constexpr std::size_t staging_bytes(int warps, int tokens) {
  return static_cast<std::size_t>(warps) * (Spread::kOutputs + tokens) * kPitch;
}

struct Inbox {
  /// Outputs r and r + 8, which one thread holds, are neighbours here.
  alignas(8) float sums[Spread::kTokens / kTokensPerMma][Spread::kMaxSegments][Spread::kOutputs];
  ptx::Barrier full;

  static __device__ int output_at(int place) { return place / 2 + place % 2 * 8; }

  /// Returns once every block of the cluster can be sent to.
  __device__ void open(int tokens, int segments) {
    // Zeros in the places that nobody sends to let `total` run without a test between its loads.
    for (int token = 0; token < tokens; ++token) {
      for (unsigned i = segments * Spread::kOutputs + threadIdx.x; i < Spread::kMaxSegments * Spread::kOutputs;
           i += blockDim.x) {
        sums[token][i / Spread::kOutputs][i % Spread::kOutputs] = 0.0F;
      }
    }
    if (threadIdx.x == 0) full.init(1);
    __syncthreads();
    if (threadIdx.x == 0) full.arrive_expecting(tokens * segments * Spread::kOutputs * sizeof(float));
    ptx::sync_cluster();
  }

  /// Waits for all the sums.
  __device__ float total(int token, int place) {
    full.wait_in_cluster(0);
    float sum = 0.0F;
#pragma unroll
    for (int segment = 0; segment < Spread::kMaxSegments; ++segment) sum += sums[token][segment][place];
    return sum;
  }
};

/// Eight lanes copy one row's segment, of which `bytes` exist. The rest is zeros.
__device__ __forceinline__ void stage_row(char* target, const char* source, int bytes) {
#pragma unroll
  for (int line = 0; line < kSegmentBytes; line += 8 * kChunkBytes) {
    const int offset = line + ptx::lane() % 8 * kChunkBytes;
    ptx::copy_async_16(target + offset, source + (offset < bytes ? offset : 0), offset < bytes);
  }
}

template <DType kType>
__device__ __forceinline__ void multiply_and_send(const char* staging, int tokens, int segment, Inbox& inbox) {
  const int lane = ptx::lane();
  const char* const rows = staging + lane % 16 * kPitch + lane / 16 * kChunkBytes;
  ptx::Fragment weights[kSteps];
#pragma unroll
  for (int step = 0; step < kSteps; ++step) weights[step] = ptx::load_matrices(rows + step * kStepBytes);
#pragma unroll 1
  for (int first = 0; first < tokens; first += kTokensPerMma) {
    const int token = min(first + lane % 8, tokens - 1);
    const char* const x = staging + (Spread::kOutputs + token) * kPitch + lane / 8 * kChunkBytes;
    float sums[4] = {};
#pragma unroll
    for (int step = 0; step < kSteps; step += 2) {
      const ptx::Fragment two_steps = ptx::load_matrices(x + step * kStepBytes);
      ptx::multiply_add<kType>(sums, weights[step], two_steps.registers);
      ptx::multiply_add<kType>(sums, weights[step + 1], two_steps.registers + 2);
    }
    float* const place = &inbox.sums[first / kTokensPerMma][segment][lane / 4 * 2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int column = lane % 4 * 2 + i;
      if (first + column < tokens) {
        ptx::send_to(column, place, inbox.full, __float_as_uint(sums[i]), __float_as_uint(sums[2 + i]));
      }
    }
  }
}

/// The grid is (block in the cluster, tile of outputs, tile of tokens).
template <DType kType>
__global__ __launch_bounds__(Spread::kMaxWarps* kLanes) void kernel(const __grid_constant__ LogitsCall call) {
  __shared__ Inbox inbox;
  extern __shared__ __align__(kChunkBytes) char all_staging[];
  ptx::allow_next_kernel();

  const int block = static_cast<int>(blockIdx.x);
  const int thread = static_cast<int>(threadIdx.x);
  const int first_output = static_cast<int>(blockIdx.y) * Spread::kOutputs;
  const int first_token = static_cast<int>(blockIdx.z) * Spread::kTokens;
  const int tokens = min(Spread::kTokens, call.tokens - first_token);
  const int own_tokens = ceil_div(tokens - block, Spread::kCluster);
  const int own_output = first_output + Inbox::output_at(thread % Spread::kOutputs);
  const int segments = ceil_div(call.hidden, kSegment);
  const int segment = ptx::warp() * Spread::kCluster + block;
  const int start = segment * kSegmentBytes;
  const int bytes = min(kSegmentBytes, call.hidden * kElementBytes - start);
  char* const staging = all_staging + staging_bytes(ptx::warp(), tokens);

  constexpr int kRowsAtOnce = kLanes / 8;
  const int row = ptx::lane() / 8;
  const char* weights[Spread::kOutputs / kRowsAtOnce];
#pragma unroll
  for (int i = 0; i < Spread::kOutputs / kRowsAtOnce; ++i) {
    weights[i] = call.weights_of(min(first_output + i * kRowsAtOnce + row, call.outputs() - 1)).data + start;
    if (segment < segments && ptx::lane() % 8 == 0) ptx::prefetch_bulk(weights[i], bytes);
  }
  if (own_output < call.experts) prefetch_element(call.bias, own_output);
  const char* const x = Row::of(call.x, first_token).data + start;
  const std::int64_t x_pitch = call.x.strides[0] * kElementBytes;

  inbox.open(own_tokens, segments);
  ptx::wait_for_previous_kernel();

  if (segment < segments) {
#pragma unroll
    for (int i = 0; i < Spread::kOutputs / kRowsAtOnce; ++i) {
      stage_row(staging + (i * kRowsAtOnce + row) * kPitch, weights[i], bytes);
    }
    for (int t = row; t < tokens; t += kRowsAtOnce) {
      stage_row(staging + (Spread::kOutputs + t) * kPitch, x + t * x_pitch, bytes);
    }
  }
  const float bias = call.bias_of(own_output);
  ptx::wait_for_async_copies();
  __syncwarp();
  if (segment < segments) multiply_and_send<kType>(staging, tokens, segment, inbox);

  // A block that is sent anything stays until it has all arrived.
  for (int own = thread / Spread::kOutputs; own < own_tokens; own += static_cast<int>(blockDim.x) / Spread::kOutputs) {
    const float total = inbox.total(own, thread % Spread::kOutputs);
    if (own_output < call.outputs()) call.store(first_token + own * Spread::kCluster + block, own_output, total + bias);
  }
}

}  // namespace moesaic::routing::gpu::spread
