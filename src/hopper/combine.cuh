#pragma once

#include "hopper/parameters.cuh"
#include "hopper/ptx/copy.cuh"

namespace moesaic::hopper {

/// Up to kRunColumns columns of one token's output, as one warp sees them.
struct Run {
  int token;
  int column;
  int y_column;
  Target own;  ///< lane j has the target of choice j
};

/// What Y holds until it is written, where the sum polls it. Rounding never gives a NaN with its sign set.
inline constexpr std::uint32_t kUnwritten = 0xFFFFFFFF;

/// In any lane of the warp.
template <int kChoices, int kRuns>
__device__ __forceinline__ bool is_any_unwritten(const uint4 (&rows)[kChoices][kRuns]) {
  std::uint32_t largest = 0;
#pragma unroll
  for (int i = 0; i < kChoices * kRuns; ++i) {
    const uint4& bits = rows[i / kRuns][i % kRuns];
    largest = __vimax3_u32(__vimax3_u32(largest, bits.x, bits.y), bits.z, bits.w);
  }
  return __any_sync(ptx::kWholeWarp, largest == kUnwritten);
}

/// Sums in FP32, in the order of the choices. All the rows of a batch are requested before the first is used.
template <bool kMayPoll, int kRuns, bool kFp16>
__device__ __forceinline__ void sum_runs_as(const Sum& sum, Run (&runs)[kRuns]) {
  constexpr int kBatch = 12;
  const int offset = 8 * ptx::lane();
  const auto stride = static_cast<std::uint32_t>(sum.y.stride);
  float totals[kRuns][8] = {};
  const auto add = [&](int run, uint4 bits, float gate) {
    float values[8];
    widen_piece(bits, kFp16, values);
#pragma unroll
    for (int i = 0; i < 8; ++i) totals[run][i] = fmaf(gate, values[i], totals[run][i]);
  };
#pragma unroll
  for (Run& run : runs) {
    if (run.own.row < 0 || ptx::lane() >= sum.per_token || run.column >= sum.hidden) run.own = {-1, 0.0F};
  }

#pragma unroll 1
  for (int first = 0; first < sum.per_token; first += kBatch) {
    uint4 rows[kBatch][kRuns] = {};
    do {
#pragma unroll
      for (int i = 0; i < kBatch * kRuns; ++i) {
        const int choice = first + i / kRuns;
        const Run& run = runs[i % kRuns];
        const int row = __shfl_sync(ptx::kWholeWarp, run.own.row, choice);
        const std::byte* source =
            sum.y.data + 2 * (run.y_column + offset) + std::uint64_t{stride} * static_cast<std::uint32_t>(row);
        if (row >= 0 && choice < 32 && run.column + offset < sum.hidden)
          rows[i / kRuns][i % kRuns] = ptx::load_relaxed(source);
      }
    } while (kMayPoll && sum.polled && is_any_unwritten(rows));
#pragma unroll
    for (int i = 0; i < kBatch * kRuns; ++i) {
      const int choice = first + i / kRuns;
      if (i % (2 * kRuns) == 0 && choice >= sum.per_token) break;
      add(i % kRuns, rows[i / kRuns][i % kRuns], __shfl_sync(ptx::kWholeWarp, runs[i % kRuns].own.gate, choice));
    }
  }
#pragma unroll
  for (int i = 0; i < kRuns; ++i) {
    const int column = runs[i].column + offset;
    if (column >= sum.hidden) continue;
    if (sum.addend.data != nullptr)
      add(i, *reinterpret_cast<const uint4*>(sum.addend.row(runs[i].token) + 2 * column), 1.0F);
    __stcs(reinterpret_cast<uint4*>(sum.out.row(runs[i].token) + 2 * column), round_piece(totals[i], kFp16));
  }
}

/// Afterwards, only lanes that had a row to add have one in `own`.
template <bool kMayPoll = false, int kRuns>
__device__ __forceinline__ void sum_runs(const Sum& sum, Run (&runs)[kRuns]) {
  if (sum.fp16) {
    sum_runs_as<kMayPoll, kRuns, true>(sum, runs);
  } else {
    sum_runs_as<kMayPoll, kRuns, false>(sum, runs);
  }
}

}  // namespace moesaic::hopper
