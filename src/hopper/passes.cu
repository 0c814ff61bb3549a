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

/// FP8 input keeps its scale, and so its codes. MXFP8 moves to the largest of a group's four, a power of two away.
__device__ void stage_channels(const Staging& s, unsigned index) {
  const unsigned per_token = s.target_channels / 16;
  const int token = static_cast<int>(index / per_token);
  const int channel = static_cast<int>(index % per_token) * 16;
  float values[16] = {};
  const float given = token < s.tokens && channel < s.hidden ? read_channels(s, token, channel, values) : 0.0F;
  const float static_scale = s.static_scale != nullptr && !s.scales ? *s.static_scale : 0.0F;
  if (s.operand == DType::e4m3) {
    const Fp8Piece piece = quantize_piece(values, {s.scales ? group_max(given) : static_scale, s.power_of_two_scales});
    if (token >= s.tokens) return;
    *reinterpret_cast<uint4*>(s.target.row(token) + channel) = piece.codes;
    if (index % kGroupLanes == 0) s.target_scales[index / kGroupLanes] = piece.scale;
  } else if (token < s.tokens) {
#pragma unroll
    for (float& value : values) value = clip(value, static_scale != 0.0F ? kE4m3Max * static_scale : INFINITY);
    auto* pieces = reinterpret_cast<uint4*>(s.target.row(token) + 2 * channel);
    pieces[0] = round_piece(values, s.operand == DType::fp16);
    pieces[1] = round_piece(values + 8, s.operand == DType::fp16);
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
  stage_channels(staging, (blockIdx.x - counting) * kThreads + threadIdx.x);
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
  sort.run(s.choices, s.begin(), s.end(), other_chunks, blockIdx.x == 0, s.cut, s.plan, s.unreduced);
}

}  // namespace

void load_passes() {
  cudaFuncAttributes attributes{};
  check_cuda(cudaFuncGetAttributes(&attributes, count_and_stage), "load a kernel");
  check_cuda(cudaFuncGetAttributes(&attributes, sort_chunks), "load a kernel");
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
  const int staging_blocks =
      arrangement.staged ? ceil_div(staging.tokens * (staging.target_channels / 16), kThreads) : 0;
  if (counting + staging_blocks > 0) {
    launch_kernel(count_and_stage, {dim3(counting + staging_blocks), dim3(kThreads)}, launch, sorting, staging,
                  counting);
  }
  if (chunks > 0) launch_kernel(sort_chunks, {dim3(chunks), dim3(kThreads)}, launch, sorting);
}

}  // namespace moesaic::hopper
