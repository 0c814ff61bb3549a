#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

#include "core/reference.hpp"
#include "moesaic/weights.hpp"
#include "support/tensors.hpp"

/// Reads quantised tensors by the formats' definitions, in float64 and without the library's codecs.
namespace moesaic::test {

inline double e4m3_value(int code) {
  const int exponent = (code >> 3) & 15;
  const double fraction = (code & 7) / 8.0;
  const double magnitude = exponent == 0 ? std::ldexp(fraction, -6) : std::ldexp(1 + fraction, exponent - 7);
  if ((code & 0x7F) == 0x7F) return NAN;
  return code >= 0x80 ? -magnitude : magnitude;
}

inline double e2m1_value(int code) {
  static const std::vector<double> magnitudes{0, 0.5, 1, 1.5, 2, 3, 4, 6};
  return code >= 8 ? -magnitudes[code - 8] : magnitudes[code];
}

/// Row-major; a value is its code times its scale.
struct Decoded {
  std::vector<double> codes;
  std::vector<double> scales;

  [[nodiscard]] double value(std::size_t i) const { return codes[i] * scales[i]; }
};

/// `group` is the count of inputs that share a scale.
inline Decoded decode(const Weights& weights, int group) {
  Decoded out;
  if (weights.data.dtype == DType::u8) {
    for (const int byte : to_bytes(weights.data)) {
      for (const int code : {byte % 16, byte / 16}) {
        out.codes.push_back(weights.format == Format::int4 ? code : e2m1_value(code));
      }
    }
  } else {
    out.codes = values_of(weights.data);
  }
  out.scales.assign(out.codes.size(), 1);
  if (!weights.scale || out.codes.empty()) return out;

  const Tensor& scale = *weights.scale;
  const std::vector<double> scales = values_of(scale);
  const auto globals = weights.global_scale ? values_of(*weights.global_scale) : std::vector<double>{};
  const auto zero_points = weights.zero_point ? to_bytes(*weights.zero_point) : std::vector<std::uint8_t>{};
  const std::int64_t rows = weights.data.shape[1];
  const std::int64_t columns = std::ssize(out.codes) / weights.data.shape[0] / rows;
  for (std::int64_t i = 0; i < std::ssize(out.codes); ++i) {
    const std::int64_t expert = i / columns / rows;
    const std::int64_t row = i / columns % rows / (weights.format == Format::fp8_block ? group : 1);
    std::int64_t at = expert;
    if (scale.rank >= 2) at = at * scale.shape[1] + row;
    if (scale.rank == 3) at = at * scale.shape[2] + i % columns / group;
    out.scales[i] = scales.at(at) * (globals.empty() ? 1 : globals[expert]);
    if (weights.format == Format::int4) out.codes[i] -= zero_points.empty() ? 8 : zero_points.at(at);
  }
  return out;
}

}  // namespace moesaic::test
