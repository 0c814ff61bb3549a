#pragma once

#include <cmath>
#include <cstdint>

#include "formats/elements.hpp"
#include "moesaic/bench.hpp"

/// The bench's own loops, written once for both devices.
namespace moesaic::bench {

/// SplitMix64's output at position `index`, so that every thread can draw its own value.
MOESAIC_SHARED std::uint64_t random_bits(std::uint64_t seed, std::uint64_t index) {
  std::uint64_t bits = seed + (index + 1) * 0x9E3779B97F4A7C15ULL;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL;
  return bits ^ (bits >> 31);
}

/// Close to a standard normal: the sum of four uniform values, which costs far less than a logarithm.
MOESAIC_SHARED float normal_from(std::uint64_t bits) {
  const auto sum = static_cast<int>((bits & 0xFFFF) + ((bits >> 16) & 0xFFFF) + ((bits >> 32) & 0xFFFF) + (bits >> 48));
  return static_cast<float>(sum - 2 * 0xFFFF) * (1.7320508F / 65536.0F);
}

enum class Distribution : std::uint8_t {
  normal,
  spread,   ///< uniform from 0.5 to 1.5
  octaves,  ///< 0.5, 1 or 2
  bytes,    ///< any byte
};

struct Fill {
  std::int64_t size;
  void* data;
  DType dtype;
  Distribution distribution;
  float gain;
  std::uint64_t seed;

  MOESAIC_SHARED void operator()(std::int64_t index) const {
    const std::uint64_t bits = random_bits(seed, static_cast<std::uint64_t>(index));
    if (distribution == Distribution::bytes) {
      static_cast<std::uint8_t*>(data)[index] = static_cast<std::uint8_t>(bits);
      return;
    }
    const auto low = static_cast<std::uint32_t>(bits & 0xFFFF);
    float value = normal_from(bits);
    if (distribution == Distribution::spread) value = 0.5F + static_cast<float>(low) * (1.0F / 65536.0F);
    if (distribution == Distribution::octaves) value = 0.5F * static_cast<float>(1U << (low % 3));
    store_float(data, dtype, index, value * gain);
  }
};

/// Ids and gates, [calls, tokens, top_k]: the largest of random logits, and their softmax.
struct DrawRouting {
  std::int64_t size;  ///< calls × tokens
  std::int64_t tokens;
  int top_k;
  int experts;
  int local_experts;
  Pattern pattern;
  std::uint64_t seed;
  std::int32_t* all_ids;
  float* all_gates;

  MOESAIC_SHARED void operator()(std::int64_t row) const {
    const std::uint64_t call_seed = random_bits(seed, static_cast<std::uint64_t>(row / tokens));
    const std::uint64_t row_seed = random_bits(~seed, static_cast<std::uint64_t>(row));
    std::int32_t* ids = all_ids + row * top_k;
    float* gates = all_gates + row * top_k;

    // Half of the choices, over any two rows, go to the hot tenth, as far as distinct choices allow.
    const int hot = pattern == Pattern::hot_tenth ? ceil_div(experts, 10) : 0;
    int hot_choices = (top_k + static_cast<int>(row & 1)) / 2;
    if (hot_choices < top_k - (experts - hot)) hot_choices = top_k - (experts - hot);
    if (hot_choices > hot) hot_choices = hot;
    choose(0, hot, hot_choices, call_seed, row_seed, ids, gates);
    choose(hot, experts, top_k - hot_choices, call_seed, row_seed, ids + hot_choices, gates + hot_choices);

    const auto favourite = static_cast<int>(call_seed % static_cast<std::uint64_t>(local_experts));
    float sum = 0;
    for (int j = 0; j < top_k; ++j) sum += expf(gates[j]);
    for (int j = 0; j < top_k; ++j) {
      gates[j] = expf(gates[j]) / sum;
      if (pattern == Pattern::one_expert) ids[j] = favourite;
      if (pattern == Pattern::hot_tenth) ids[j] = (ids[j] + favourite) % experts;
    }
  }

  /// The `count` experts of [first, last) with the largest logits, best first.
  static MOESAIC_SHARED void choose(int first, int last, int count, std::uint64_t call_seed, std::uint64_t row_seed,
                                    std::int32_t* ids, float* logits) {
    int held = 0;
    for (int expert = first; count > 0 && expert < last; ++expert) {
      const auto index = static_cast<std::uint64_t>(expert);
      const float logit =
          normal_from(random_bits(row_seed, index)) + 0.25F * normal_from(random_bits(call_seed, index));
      if (held == count && logit <= logits[count - 1]) continue;
      int place = held < count ? held++ : count - 1;
      for (; place > 0 && logits[place - 1] < logit; --place) {
        logits[place] = logits[place - 1];
        ids[place] = ids[place - 1];
      }
      logits[place] = logit;
      ids[place] = expert;
    }
  }
};

/// How a matrix is stored: elements, and a scale for each block of them.
struct Encoding {
  enum class Element : std::uint8_t { plain, e2m1, int4 };

  Element element = Element::plain;
  DType dtype = DType::bf16;
  DType scale_dtype = DType::fp32;
  int block_rows = 0;  ///< 0 if there are no scales
  int block_columns = 0;
  bool global_scale = false;
};

/// A stack of row-major matrices, read as the values that they stand for.
struct MatrixView {
  Encoding encoding;
  int rows;
  int columns;
  const void* data;
  const void* scale;
  const float* global_scale;

  /// One row, with the offsets that its elements share worked out once.
  struct Row {
    std::int64_t first_element;
    std::int64_t first_scale;
    float factor;
  };

  [[nodiscard]] MOESAIC_SHARED Row row(std::int64_t matrix, int index) const {
    Row result{(matrix * rows + index) * columns, 0, encoding.global_scale ? global_scale[matrix] : 1.0F};
    if (encoding.block_rows == 0) return result;
    result.first_scale = (matrix * ceil_div(rows, encoding.block_rows) + index / encoding.block_rows) *
                         ceil_div(columns, encoding.block_columns);
    return result;
  }

  [[nodiscard]] MOESAIC_SHARED float at(const Row& from, int column) const {
    const float value = element(from.first_element + column);
    if (encoding.block_rows == 0) return value;
    return value * load_float(scale, encoding.scale_dtype, from.first_scale + column / encoding.block_columns) *
           from.factor;
  }

  [[nodiscard]] MOESAIC_SHARED float element(std::int64_t index) const {
    if (encoding.element == Encoding::Element::plain) return load_float(data, encoding.dtype, index);
    const int nibble = (static_cast<const std::uint8_t*>(data)[index >> 1] >> (4 * (index & 1))) & 15;
    return encoding.element == Encoding::Element::e2m1 ? from_e2m1(static_cast<std::uint8_t>(nibble))
                                                       : static_cast<float>(nibble - 8);
  }
};

/// out[i] = row `rows[i]` of one matrix, as float32.
struct Gather {
  std::int64_t size;  ///< rows × columns
  MatrixView source;
  std::int64_t matrix;
  const std::int32_t* rows;
  float* out;

  MOESAIC_SHARED void operator()(std::int64_t index) const {
    out[index] = source.at(source.row(matrix, rows[index / source.columns]), static_cast<int>(index % source.columns));
  }
};

/// out[p] = matrix `matrices[p]` × vector p / `uses`, or zeros for matrix -1. Several lanes may share one output.
struct Multiply {
  std::int64_t size;  ///< products × rows
  MatrixView source;
  const std::int32_t* matrices;
  const float* vectors;
  int uses;
  float* out;

  [[nodiscard]] MOESAIC_SHARED float partial_sum(std::int64_t index, int lane, int lanes) const {
    const std::int64_t product = index / source.rows;
    if (matrices[product] < 0) return 0;
    const MatrixView::Row row = source.row(matrices[product], static_cast<int>(index % source.rows));
    const float* vector = vectors + product / uses * source.columns;
    float sum = 0;
    for (int column = lane; column < source.columns; column += lanes) sum += source.at(row, column) * vector[column];
    return sum;
  }

  MOESAIC_SHARED void operator()(std::int64_t index) const { out[index] = partial_sum(index, 0, 1); }
};

}  // namespace moesaic::bench
