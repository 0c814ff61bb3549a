#pragma once

#include "hopper/parameters.cuh"

namespace moesaic::hopper {

/// Columns [begin, end) of the output, which start at column `y_begin` of Y.
struct Columns {
  int begin;
  int end;
  int y_begin;
};

/// One warp sums up to 256 · kPieces columns of one token, in FP32 and in the order of its choices. Lane j brings the
/// target of choice j. All of a batch's rows are requested before the first is used.
template <int kPieces, bool kFp16>
__device__ __forceinline__ void sum_choices_as(const Sum& sum, int token, Target own, Columns columns) {
  constexpr int kBatch = 12;
  const int offset = 8 * ptx::lane();
  const auto present = [&](int piece) { return columns.begin + offset + 256 * piece < columns.end; };
  float totals[kPieces][8] = {};
  const auto add = [&](int piece, uint4 bits, float gate) {
    float values[8];
    widen_piece(bits, kFp16, values);
#pragma unroll
    for (int i = 0; i < 8; ++i) totals[piece][i] = fmaf(gate, values[i], totals[piece][i]);
  };
  if (own.row < 0 || ptx::lane() >= sum.per_token) own = {-1, 0.0F};

  const std::byte* y = sum.y.data + 2 * (columns.y_begin + offset);
  const auto stride = static_cast<std::uint32_t>(sum.y.stride);
#pragma unroll 1
  for (int first = 0; first < sum.per_token; first += kBatch) {
    uint4 rows[kBatch][kPieces] = {};
    float gates[kBatch];
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      const int row = __shfl_sync(ptx::kWholeWarp, own.row, first + j);
      gates[j] = __shfl_sync(ptx::kWholeWarp, own.gate, first + j);
      const auto* source = reinterpret_cast<const uint4*>(y + std::uint64_t{stride} * static_cast<std::uint32_t>(row));
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        if (row >= 0 && first + j < 32 && present(piece)) rows[j][piece] = __ldcg(source + 32 * piece);
      }
    }
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      if (j % 2 == 0 && first + j >= sum.per_token) break;
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) add(piece, rows[j][piece], gates[j]);
    }
  }
#pragma unroll
  for (int piece = 0; piece < kPieces; ++piece) {
    if (!present(piece)) continue;
    const int byte = 2 * (columns.begin + offset + 256 * piece);
    if (sum.addend.data != nullptr) add(piece, *reinterpret_cast<const uint4*>(sum.addend.row(token) + byte), 1.0F);
    *reinterpret_cast<uint4*>(sum.out.row(token) + byte) = round_piece(totals[piece], kFp16);
  }
}

template <int kPieces>
__device__ __forceinline__ void sum_choices(const Sum& sum, int token, Target own, Columns columns) {
  if (sum.fp16) {
    sum_choices_as<kPieces, true>(sum, token, own, columns);
  } else {
    sum_choices_as<kPieces, false>(sum, token, own, columns);
  }
}

/// A combine task's item: one token's run of columns in a slab.
struct Item {
  int token;
  Columns columns;

  __device__ Item(const Parameters& p, int slab, int index, int run_columns) : token(index / p.tasks.slab_runs) {
    const int column = (index - token * p.tasks.slab_runs.value) * run_columns;
    const int width = p.tasks.slab_columns;
    columns = {slab * width + column, min((slab + 1) * width, p.sum.hidden), slab % 2 * width + column};
  }
};

}  // namespace moesaic::hopper
