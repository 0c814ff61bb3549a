#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "formats/elements.hpp"
#include "formats/format_table.hpp"

/// Quantisation, written once for both devices. A team of threads works on one block of values that share a scale.
namespace moesaic::quantization {

enum class Code : std::uint8_t { plain, e4m3, e2m1, nibble };

/// How a block's scale follows from its values.
enum class ScaleRule : std::uint8_t {
  none,            ///< the tensor's scale is all there is
  fit,             ///< the largest magnitude gets the largest code
  token,           ///< the same above a floor, as engines do for a row of activations
  channel_group,   ///< the same above the floor of `activation_scale`
  fit_both_sides,  ///< the range, with zero in it, is spread over the 16 nibbles
};

/// The largest magnitudes on each side of zero, as bits: an integer maximum keeps a NaN, where fmaxf drops it.
struct Extent {
  std::uint32_t above = 0;
  std::uint32_t below = 0;

  MOESAIC_SHARED void include(float value) {
    const std::uint32_t magnitude = bits_of(fabsf(value));
    if ((bits_of(value) >> 31) != 0) {
      below = magnitude > below ? magnitude : below;
    } else {
      above = magnitude > above ? magnitude : above;
    }
  }
  [[nodiscard]] MOESAIC_SHARED std::uint32_t largest() const { return above > below ? above : below; }
};

/// The first three find the scale of each whole matrix, in the place where it will be stored. A static scale needs
/// only the first.
enum class Pass : std::uint8_t { start, measure, settle, encode };

struct Job {
  Tensor source{};                          ///< [matrices, rows, columns], any strides; the count of columns is even
  const std::int32_t* real_rows = nullptr;  ///< if set, later rows count as zeros

  Code code = Code::plain;
  ScaleRule rule = ScaleRule::none;
  std::int64_t block_rows = 1;
  std::int64_t block_columns = 0;
  float tensor_range = 0.0F;  ///< a matrix's largest magnitude over its scale
  float static_scale = 0.0F;  ///< if not 0, the scale of every matrix

  /// Outputs are contiguous. Scales and zero points have one entry a block; those that are absent are null.
  Tensor data{};
  Tensor scale{};
  std::uint8_t* zero_points = nullptr;
  float* tensor_scales = nullptr;

  [[nodiscard]] MOESAIC_SHARED std::int64_t blocks_down() const { return ceil_div(source.shape[1], block_rows); }
  [[nodiscard]] MOESAIC_SHARED std::int64_t blocks_across() const { return ceil_div(source.shape[2], block_columns); }
  [[nodiscard]] MOESAIC_SHARED std::int64_t items(Pass pass) const {
    return source.shape[0] * (pass == Pass::start || pass == Pass::settle ? 1 : blocks_down() * blocks_across());
  }
};

/// Two values that are neighbours along a row, as 4-bit formats pack them.
struct Pair {
  std::int64_t index;  ///< of the first, in row-major order
  float first;
  float second;
};

class Block {
 public:
  MOESAIC_SHARED Block(const Job& job, std::int64_t index) : job_(job) {
    const std::int64_t band = index / job.blocks_across();
    matrix_ = band / job.blocks_down();
    first_row_ = (band - matrix_ * job.blocks_down()) * job.block_rows;
    first_column_ = (index - band * job.blocks_across()) * job.block_columns;
  }

  [[nodiscard]] MOESAIC_SHARED std::int64_t matrix() const { return matrix_; }

  /// Visits this thread's share.
  template <class Team, class Visitor>
  MOESAIC_SHARED void for_each_pair(const Team& team, const Visitor& visit) const {
    const Tensor& source = job_.source;
    const std::int64_t end_row = lesser(first_row_ + job_.block_rows, source.shape[1]);
    const std::int64_t end_column = lesser(first_column_ + job_.block_columns, source.shape[2]);
    for (std::int64_t row = first_row_; row < end_row; ++row) {
      const bool real = job_.real_rows == nullptr || row < *job_.real_rows;
      const std::int64_t from = matrix_ * source.strides[0] + row * source.strides[1];
      const std::int64_t to = (matrix_ * source.shape[1] + row) * source.shape[2];
      const auto at = [&](std::int64_t column) {
        return real ? load_float(source.data, source.dtype, from + column * source.strides[2]) : 0.0F;
      };
      for (std::int64_t column = first_column_ + 2 * team.rank; column < end_column; column += 2 * team.size) {
        visit(Pair{to + column, at(column), at(column + 1)});
      }
    }
  }

  template <class Team>
  [[nodiscard]] MOESAIC_SHARED Extent extent(const Team& team) const {
    Extent own;
    for_each_pair(team, [&](const Pair& pair) {
      own.include(pair.first);
      own.include(pair.second);
    });
    return {team.largest(own.above), team.largest(own.below)};
  }

 private:
  static MOESAIC_SHARED std::int64_t lesser(std::int64_t a, std::int64_t b) { return a < b ? a : b; }

  const Job& job_;
  std::int64_t matrix_;
  std::int64_t first_row_;
  std::int64_t first_column_;
};

inline constexpr float kLargestNibble = 15.0F;

MOESAIC_SHARED float largest_of(Code code) {
  if (code == Code::nibble) return kLargestNibble - kDefaultZeroPoint;
  return code == Code::e4m3 ? kE4m3Max : kE2m1Max;
}

/// A float32 scale is never zero or subnormal, since readers may invert it.
MOESAIC_SHARED float fitted_scale(float largest, float range) {
  if (!std::isfinite(largest)) return NAN;
  return largest == 0.0F ? 1.0F : fmaxf(largest / range, FLT_MIN);
}

/// Before it is rounded to its type. NaN for a block that is not finite: 4-bit codes have no other way to say so.
MOESAIC_SHARED float block_scale(const Job& job, Extent extent, float tensor_scale) {
  const float largest = float_from_bits(extent.largest());
  if (!std::isfinite(largest)) return NAN;
  switch (job.rule) {
    case ScaleRule::token:
      return fmaxf(largest / kE4m3Max, 1.0F / (kE4m3Max * 512.0F));
    case ScaleRule::channel_group:
      return activation_scale(largest, false);
    case ScaleRule::fit_both_sides:
      return float_from_bits(extent.above) / kLargestNibble + float_from_bits(extent.below) / kLargestNibble;
    default:
      return job.scale.dtype == DType::fp32 ? fitted_scale(largest, largest_of(job.code))
                                            : largest / (largest_of(job.code) * tensor_scale);
  }
}

MOESAIC_SHARED void store_scale(const Tensor& scales, std::int64_t index, float scale) {
  if (scales.dtype == DType::e8m0 && std::isnan(scale)) {
    static_cast<std::uint8_t*>(scales.data)[index] = 0xFF;
  } else {
    store_float(scales.data, scales.dtype, index, scale);
  }
}

MOESAIC_SHARED float over(float value, float scale) { return scale == 0.0F ? 0.0F : value / scale; }

MOESAIC_SHARED std::uint8_t to_nibble(float value) {
  return static_cast<std::uint8_t>(fminf(fmaxf(value, 0.0F), kLargestNibble));
}

MOESAIC_SHARED void store_pair(const Job& job, const Pair& pair, float scale, float zero_point) {
  auto* const bytes = static_cast<std::uint8_t*>(job.data.data);
  const float first = over(pair.first, scale);
  const float second = over(pair.second, scale);
  if (job.code == Code::e2m1) {
    bytes[pair.index >> 1] = static_cast<std::uint8_t>(to_e2m1(first) | to_e2m1(second) << 4);
  } else if (job.code == Code::nibble) {
    bytes[pair.index >> 1] =
        static_cast<std::uint8_t>(to_nibble(rintf(first) + zero_point) | to_nibble(rintf(second) + zero_point) << 4);
  } else {
    store_float(bytes, job.data.dtype, pair.index, first);
    store_float(bytes, job.data.dtype, pair.index + 1, second);
  }
}

template <class Team>
MOESAIC_SHARED void encode_block(const Job& job, std::int64_t index, const Team& team) {
  const Block block(job, index);
  float scale = job.tensor_scales == nullptr ? 1.0F : job.tensor_scales[block.matrix()];
  float zero_point = kDefaultZeroPoint;
  if (job.rule != ScaleRule::none) {
    const Extent extent = block.extent(team);
    if (team.rank == 0) store_scale(job.scale, index, block_scale(job, extent, scale));
    // Values are divided by the scale as it was rounded and stored.
    team.wait();
    scale *= load_float(job.scale.data, job.scale.dtype, index);
    if (job.zero_points != nullptr) {
      zero_point = to_nibble(rintf(over(float_from_bits(extent.below), scale)));
      if (team.rank == 0) job.zero_points[index] = static_cast<std::uint8_t>(zero_point);
    }
  }
  block.for_each_pair(team, [&](const Pair& pair) { store_pair(job, pair, scale, zero_point); });
}

/// A Team has `rank` and `size`, `largest(bits)` over its threads, `wait()` for their stores, and an atomic `raise`.
template <class Team>
MOESAIC_SHARED void run_item(const Job& job, Pass pass, std::int64_t index, const Team& team) {
  if (pass == Pass::encode) {
    encode_block(job, index, team);
  } else if (pass == Pass::measure) {
    const Block block(job, index);
    const float largest = float_from_bits(block.extent(team).largest());
    if (team.rank == 0) team.raise(job.tensor_scales[block.matrix()], largest);
  } else if (team.rank == 0) {
    float& scale = job.tensor_scales[index];
    scale = pass == Pass::start ? job.static_scale : fitted_scale(scale, job.tensor_range);
  }
}

/// On the current GPU.
void run_on_gpu(const Job& job, Pass pass, Stream stream);

}  // namespace moesaic::quantization
