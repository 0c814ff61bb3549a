#include <algorithm>

#include "core/launch_kernel.cuh"
#include "hopper/passes.cuh"

namespace moesaic::hopper {
namespace {

constexpr int kThreads = 512;

struct Sorting {
  Choices choices;
  TileCut cut;
  Plan plan;
  UnreducedTargets unreduced;
  int* histograms;  ///< [chunk][expert]
  int chunks;
  int chunk_pairs;
  int* progress;
  int progress_words;

  [[nodiscard]] __device__ int begin() const { return static_cast<int>(blockIdx.x) * chunk_pairs; }
  [[nodiscard]] __device__ int end() const { return min(begin() + chunk_pairs, choices.pairs); }
};

/// Reads 16 channels and returns the scale that they were quantised with, or 0.
__device__ float read_channels(const Staging& s, int token, int channel, float (&values)[16]) {
  const std::byte* row = s.source.row(token);
  if (!s.scales) {
    const auto* pieces = reinterpret_cast<const uint4*>(row + 2 * channel);
    const uint4 low = pieces[0];
    const uint4 high = pieces[1];
    widen_piece(low, s.dtype == DType::fp16, values);
    widen_piece(high, s.dtype == DType::fp16, values + 8);
    return 0.0F;
  }
  const float scale =
      s.scales.real(token, channel >> s.scale_shift) * (s.global_scale != nullptr ? *s.global_scale : 1.0F);
  if (s.dtype == DType::e4m3) {
    const codec::Words words = codec::load_words(row + channel);
#pragma unroll
    for (int i = 0; i < 16; i += 2) {
      const float2 pair = __half22float2(__nv_cvt_fp8x2_to_halfraw2(words.at[i / 4] >> (i % 4 * 8), __NV_E4M3));
      values[i] = pair.x * scale;
      values[i + 1] = pair.y * scale;
    }
  } else {
    const std::uint64_t nibbles = *reinterpret_cast<const std::uint64_t*>(row + channel / 2);
#pragma unroll
    for (int i = 0; i < 16; ++i) values[i] = from_e2m1(nibbles >> (4 * i) & 15) * scale;
  }
  return fabsf(scale);
}

/// One thread's 16 channels in the operand's type: one piece of FP8, or two of 16 bits.
struct StagedChannels {
  int token;
  int index;  ///< along the row
  Fp8Piece fp8;
  uint4 pieces[2];

  /// FP8 input keeps its scale, and so its codes. MXFP8 moves to the largest of a group's four, a power of two away.
  __device__ StagedChannels(const Staging& s, unsigned thread) {
    const unsigned per_token = s.target_channels / 16;
    token = static_cast<int>(thread / per_token);
    index = static_cast<int>(thread % per_token);
    float values[16] = {};
    const float given = token < s.tokens && 16 * index < s.hidden ? read_channels(s, token, 16 * index, values) : 0.0F;
    const float static_scale = s.static_scale != nullptr && !s.scales ? *s.static_scale : 0.0F;
    if (s.operand == DType::e4m3) {
      fp8 = quantize_piece(values, {s.scales ? group_max(given) : static_scale, s.power_of_two_scales});
      return;
    }
#pragma unroll
    for (float& value : values) value = clip(value, static_scale != 0.0F ? kE4m3Max * static_scale : INFINITY);
    pieces[0] = round_piece(values, s.operand == DType::fp16);
    pieces[1] = round_piece(values + 8, s.operand == DType::fp16);
  }
};

__device__ void stage_by_token(const Staging& s, unsigned thread) {
  const StagedChannels own(s, thread);
  if (own.token >= s.tokens) return;
  auto* row = reinterpret_cast<uint4*>(s.target.row(own.token));
  if (s.operand == DType::e4m3) {
    row[own.index] = own.fp8.codes;
    if (thread % kGroupLanes == 0) s.target_scales[thread / kGroupLanes] = own.fp8.scale;
  } else {
    row[2 * own.index] = own.pieces[0];
    row[2 * own.index + 1] = own.pieces[1];
  }
}

__global__ __launch_bounds__(kThreads) void stage_by_pair(const __grid_constant__ Staging s, const Target* targets,
                                                          int choices, Operand operand) {
  ptx::allow_next_kernel();
  ptx::wait_for_previous_kernel();
  const StagedChannels own(s, blockIdx.x * kThreads + threadIdx.x);
  if (own.token >= s.tokens) return;
#pragma unroll 4
  for (int choice = 0; choice < choices; ++choice) {
    const int row = targets[own.token * choices + choice].row;
    if (row < 0) continue;
    if (s.operand == DType::e4m3) {
      operand.store(row, own.index, own.fp8);
    } else {
      *operand.rows.piece(row, 2 * own.index) = own.pieces[0];
      *operand.rows.piece(row, 2 * own.index + 1) = own.pieces[1];
    }
  }
}

__device__ void count_chunk(const Sorting& s) {
  __shared__ int counts[limits::kMaxExperts + 1];
  const int buckets = s.choices.buckets();
  for (int i = threadIdx.x; i < buckets; i += kThreads) counts[i] = 0;
  __syncthreads();
  for (int pair = s.begin() + threadIdx.x; pair < s.end(); pair += kThreads) {
    const int expert = s.choices.at(pair).expert;
    if (expert >= 0) atomicAdd(&counts[expert], 1);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < buckets; i += kThreads) s.histograms[blockIdx.x * buckets + i] = counts[i];
}

/// The first `counting` blocks count experts, and the rest stage x.
__global__ __launch_bounds__(kThreads) void count_and_stage(const __grid_constant__ Sorting sorting,
                                                            const __grid_constant__ Staging staging, int counting) {
  ptx::allow_next_kernel();
  ptx::wait_for_previous_kernel();
  if (blockIdx.x < counting) return count_chunk(sorting);
  stage_by_token(staging, (blockIdx.x - counting) * kThreads + threadIdx.x);
}

__global__ __launch_bounds__(kThreads) void sort_chunks(const __grid_constant__ Sorting s) {
  __shared__ ChunkSort<kThreads> sort;
  ptx::allow_next_kernel();
  const int buckets = s.choices.buckets();
  sort.clear(buckets);
  __syncthreads();
  ptx::wait_for_previous_kernel();

  for (int i = blockIdx.x * kThreads + threadIdx.x; i < s.progress_words; i += gridDim.x * kThreads) s.progress[i] = 0;
  const auto other_chunks = [&](int expert, int own) {
    if (s.chunks == 1) return ChunkCounts{own, 0};
    ChunkCounts counts{0, 0};
#pragma unroll 16
    for (int chunk = 0; chunk < s.chunks; ++chunk) {
      const int count = s.histograms[chunk * buckets + expert];
      counts.total += count;
      counts.before += chunk < blockIdx.x ? count : 0;
    }
    return counts;
  };
  sort.run([&](int pair) { return s.choices.at(pair); }, buckets, s.begin(), s.end(), other_chunks, blockIdx.x == 0,
           s.cut, s.plan, s.unreduced);
}

}  // namespace

void load_passes() {
  cudaFuncAttributes attributes{};
  check_cuda(cudaFuncGetAttributes(&attributes, count_and_stage), "load a kernel");
  check_cuda(cudaFuncGetAttributes(&attributes, sort_chunks), "load a kernel");
  check_cuda(cudaFuncGetAttributes(&attributes, stage_by_pair), "load a kernel");
}

void stage_and_sort(const Parameters& p, const Staging& staging, const Arrangement& arrangement, int* histograms,
                    const Launch& launch) {
  const int pairs = p.choices.pairs;
  const int chunk_pairs = pairs <= 2 * kThreads ? pairs : round_up(ceil_div(pairs, kMaxSortChunks), kThreads);
  const int chunks = arrangement.local_sort ? 0 : ceil_div(pairs, chunk_pairs);
  const Sorting sorting{p.choices,
                        p.cut,
                        p.plan,
                        p.unreduced,
                        histograms,
                        chunks,
                        chunk_pairs,
                        reinterpret_cast<int*>(p.progress),
                        2 * kMaxSlabs + arrangement.max_tiles};
  const int counting = chunks > 1 ? chunks : 0;
  const int staging_blocks = ceil_div(staging.tokens * (staging.target_channels / 16), kThreads);
  if (const int blocks = counting + (arrangement.staged && !arrangement.permuted ? staging_blocks : 0); blocks > 0) {
    launch_kernel(count_and_stage, {dim3(blocks), dim3(kThreads)}, launch, sorting, staging, counting);
  }
  if (chunks > 0) launch_kernel(sort_chunks, {dim3(chunks), dim3(kThreads)}, launch, sorting);
  if (arrangement.permuted) {
    launch_kernel(stage_by_pair, {dim3(staging_blocks), dim3(kThreads)}, launch, staging, p.plan.targets,
                  p.choices.per_token.value, p.operands[kFirstGemm]);
  }
}

}  // namespace moesaic::hopper
