#pragma once

#include <cmath>
#include <cstdint>

#include "formats/activation.hpp"
#include "formats/elements.hpp"
#include "moesaic/limits.hpp"
#include "moesaic/router.hpp"

/// From logits to experts and gates: the arguments and the maths that both devices share.
namespace moesaic::routing {

/// A checked router and its inputs, as plain values. A tensor that is absent has null data.
struct Selection {
  int experts = 0;
  int top_k = 0;
  Score score = Score::softmax;
  bool renormalize = false;
  float scale = 1.0F;
  Groups groups{};
  Tensor logits{};
  Tensor bias{};
  Tensor table{};
  /// These two speak of the whole batch, in which row 0 of the logits is `first_token`.
  Tensor token_ids{};
  const std::int32_t* token_count = nullptr;
  std::int64_t first_token = 0;

  static Selection of(const Router& router, const Tensor& logits, const Tokens& tokens, std::int64_t first_token = 0);

  [[nodiscard]] MOESAIC_SHARED bool has_groups() const { return groups.count > 1; }
  [[nodiscard]] MOESAIC_SHARED bool has_table() const { return table.data != nullptr; }
  /// Otherwise logits rank the experts: the order is the same, and a score that saturates makes no false ties.
  [[nodiscard]] MOESAIC_SHARED bool ranks_by_score() const { return bias.data != nullptr || has_groups(); }
  /// The softmax's denominator cancels when gates that include the largest are renormalised.
  [[nodiscard]] MOESAIC_SHARED bool needs_softmax_total() const {
    return !renormalize || ranks_by_score() || has_table();
  }

  [[nodiscard]] MOESAIC_SHARED bool is_padding(std::int64_t row) const {
    return token_count != nullptr && first_token + row >= *token_count;
  }
  [[nodiscard]] MOESAIC_SHARED float logit(std::int64_t row, int expert) const {
    return load_float(logits.data, logits.dtype, row * logits.strides[0] + expert * logits.strides[1]);
  }
};

inline constexpr int kNoExpert = -1;

struct Choice {
  int id = kNoExpert;
  float gate = 0.0F;
};

/// int32 and float32 [T, k].
struct ChoiceTensors {
  Tensor ids;
  Tensor gates;

  MOESAIC_SHARED void store(std::int64_t row, int slot, Choice choice) const {
    static_cast<std::int32_t*>(ids.data)[row * ids.strides[0] + slot * ids.strides[1]] = choice.id;
    static_cast<float*>(gates.data)[row * gates.strides[0] + slot * gates.strides[1]] = choice.gate;
  }
};

/// What the softmax needs to know of a whole row.
struct SoftmaxRow {
  float largest = 0.0F;
  float inverse_total = 1.0F;
};

MOESAIC_SHARED float sqrt_softplus(float v) {
#ifdef __CUDA_ARCH__
  // log1pf and sqrtf branch, which would keep a lane's scores from overlapping. log(1 + u) = 2·atanh(z) with
  // z = u / (2 + u) ≤ 1/3, where seven terms of the series reach float32's precision.
  const float u = __expf(-fabsf(v));
  const float z = __fdividef(u, 2.0F + u);
  float series = 0.0F;
#pragma unroll
  for (int power = 13; power >= 1; power -= 2) series = series * (z * z) + 2.0F / power;
  float root;
  asm("sqrt.approx.f32 %0, %1;" : "=f"(root) : "f"(fmaxf(v, 0.0F) + z * series));
  return root;
#else
  return std::sqrt(std::fmax(v, 0.0F) + std::log1p(std::exp(-std::fabs(v))));
#endif
}

MOESAIC_SHARED float score_of(Score score, float logit, SoftmaxRow row) {
  switch (score) {
    case Score::softmax:
      return expf(logit - row.largest) * row.inverse_total;
    case Score::sigmoid:
      return sigmoid(logit);
    case Score::sqrt_softplus:
      return sqrt_softplus(logit);
    default:
      return logit;
  }
}

/// A float as an integer of the same order. Unlike floats these are totally ordered, so even a row of NaN has k best.
using Key = std::uint32_t;

/// Below the key of every float, so that an expert ruled out loses even to a logit of -∞.
inline constexpr Key kRuledOut = 0;

/// NaN ranks first, so that a broken row shows in its gates.
MOESAIC_SHARED Key key_of(float value) {
#ifndef __CUDA_ARCH__
  if (std::isnan(value)) return ~Key{0};
#endif
  // Adding zero turns -0 into 0, and on the GPU every NaN into 0x7FFFFFFF.
  const std::uint32_t bits = bits_of(value + 0.0F);
  return bits ^ (static_cast<std::uint32_t>(static_cast<std::int32_t>(bits) >> 31) | 0x80000000U);
}

MOESAIC_SHARED float value_of(Key key) { return float_from_bits((key >> 31) != 0 ? key ^ 0x80000000U : ~key); }

/// The last two steps of routing. The epsilon gives scores that all underflowed gates of 0 rather than NaN.
MOESAIC_SHARED float gate_of(const Selection& selection, float score, float chosen_total) {
  return selection.scale * (selection.renormalize ? score / (chosen_total + 1e-20F) : score);
}

MOESAIC_SHARED std::int64_t load_integer(const Tensor& integers, std::int64_t index) {
  return integers.dtype == DType::i64 ? static_cast<const std::int64_t*>(integers.data)[index]
                                      : static_cast<const std::int32_t*>(integers.data)[index];
}

/// A hash layer's choice. A token id or a table entry out of range names no expert.
MOESAIC_SHARED int look_up(const Selection& selection, std::int64_t row, int slot) {
  const Tensor& table = selection.table;
  const std::int64_t token =
      load_integer(selection.token_ids, (selection.first_token + row) * selection.token_ids.strides[0]);
  if (token < 0 || token >= table.shape[0]) return kNoExpert;
  const std::int64_t expert = load_integer(table, token * table.strides[0] + slot * table.strides[1]);
  return expert >= 0 && expert < selection.experts ? static_cast<int>(expert) : kNoExpert;
}

}  // namespace moesaic::routing
