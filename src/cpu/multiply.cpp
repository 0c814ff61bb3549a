#include "cpu/multiply.hpp"

#include <Eigen/Core>
#include <algorithm>
#include <array>

#include "cpu/activations.hpp"
#include "formats/elements.hpp"
#include "formats/format_table.hpp"

namespace moesaic::cpu {
namespace {

/// Inputs dequantised at a time, so that a panel stays in the first-level cache. Every group divides it.
constexpr std::int64_t kPanelDepth = 256;

using Matrix = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

template <std::size_t kCodes>
std::array<float, kCodes> table_of(float (*decode)(std::uint8_t)) {
  std::array<float, kCodes> table{};
  for (std::size_t code = 0; code < kCodes; ++code) table[code] = decode(static_cast<std::uint8_t>(code));
  return table;
}

template <class Element>
void widen(const std::uint8_t* bytes, Eigen::Map<Eigen::ArrayXf> values) {
  using Array = Eigen::Array<Element, Eigen::Dynamic, 1>;
  values = Eigen::Map<const Array>(reinterpret_cast<const Element*>(bytes), values.size()).template cast<float>();
}

/// The values of consecutive codes, before any scale.
void decode(Format format, const std::uint8_t* bytes, Eigen::Map<Eigen::ArrayXf> values) {
  static const auto e4m3 = table_of<256>(from_e4m3);
  static const auto e2m1 = table_of<16>(from_e2m1);
  static const auto int4 = table_of<16>([](std::uint8_t code) { return static_cast<float>(code); });
  float* out = values.data();
  const Eigen::Index count = values.size();
  switch (info_of(format).data_dtype) {
    case DType::bf16:
      return widen<Eigen::bfloat16>(bytes, values);
    case DType::fp16:
      return widen<Eigen::half>(bytes, values);
    case DType::e4m3:
      std::transform(bytes, bytes + count, out, [](std::uint8_t code) { return e4m3[code]; });
      return;
    default:
      const auto& nibbles = format == Format::int4 ? int4 : e2m1;
      for (Eigen::Index pair = 0; pair < count / 2; ++pair) {
        out[2 * pair] = nibbles[bytes[pair] & 15];
        out[2 * pair + 1] = nibbles[bytes[pair] >> 4];
      }
  }
}

/// W[row, first_column] and those after it.
void dequantize(const Weights& weights, const ExpertsSpec& spec, std::int64_t row, std::int64_t first_column,
                Eigen::Map<Eigen::ArrayXf> values) {
  const FormatInfo& info = info_of(weights.format);
  const std::int64_t element = row * weights.data.strides[1] + first_column / info.values_per_element;
  decode(weights.format, static_cast<const std::uint8_t*>(weights.data.data) + element * size_of(info.data_dtype),
         values);
  if (!weights.scale) return;

  const Tensor& scale = *weights.scale;
  const int group = spec.group;
  const std::int64_t run = group > 0 ? group : values.size();
  std::int64_t index = (info.scale_kind == ScaleKind::block ? row / group : row) * scale.strides[1];
  if (group > 0) index += first_column / group;
  for (std::int64_t start = 0; start < values.size(); start += run, ++index) {
    float zero = weights.format == Format::int4 ? kDefaultZeroPoint : 0;
    if (weights.zero_point) zero = static_cast<const std::uint8_t*>(weights.zero_point->data)[index];
    auto segment = values.segment(start, std::min(run, values.size() - start));
    segment = (segment - zero) * load_float(scale.data, scale.dtype, index);
  }
  // An int4 weight is the 16-bit number that dequantisers make of it. Every other format's is exact.
  if (weights.format == Format::int4) round_to_16_bits({values.data(), values.data() + values.size()}, spec.math);
}

}  // namespace

void multiply(const Weights& weights, const ExpertsSpec& spec, std::int64_t first_row, std::span<const float> inputs,
              std::span<float> product) {
  const std::int64_t tokens = std::ssize(product) / kPanelRows;
  const std::int64_t width = std::ssize(inputs) / tokens;
  const Eigen::Map<const Matrix> x(inputs.data(), tokens, width);
  Eigen::Map<Matrix> sum(product.data(), tokens, kPanelRows);
  sum.setZero();

  std::array<float, kPanelRows * kPanelDepth> panel;
  for (std::int64_t first = 0; first < width; first += kPanelDepth) {
    const std::int64_t depth = std::min(kPanelDepth, width - first);
    for (int row = 0; row < kPanelRows; ++row) {
      dequantize(weights, spec, first_row + row, first, {panel.data() + row * depth, depth});
    }
    sum.noalias() += x.middleCols(first, depth) * Eigen::Map<const Matrix>(panel.data(), kPanelRows, depth).transpose();
  }
}

}  // namespace moesaic::cpu
