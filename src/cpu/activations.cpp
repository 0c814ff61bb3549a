#include "cpu/activations.hpp"

#include <algorithm>

#include "formats/activation.hpp"
#include "formats/elements.hpp"
#include "formats/format_table.hpp"

namespace moesaic::cpu {
namespace {

void round_to_fp8(std::span<float> values, float scale) {
  for (float& value : values) value = from_e4m3(to_e4m3(value / scale)) * scale;
}

void dequantize(const Quantized& x, std::int64_t token, std::span<float> row) {
  const int group = info_of(x.format).group;
  const auto* codes = static_cast<const std::uint8_t*>(x.data.data) + token * x.data.strides[0];
  const std::int64_t first_scale = x.format == InputFormat::fp8_tensor ? 0 : token * x.scale.strides[0];
  const float global_scale = x.global_scale ? *static_cast<const float*>(x.global_scale->data) : 1.0F;
  for (std::int64_t c = 0; c < std::ssize(row); ++c) {
    const float value =
        x.format == InputFormat::nvfp4 ? from_e2m1((codes[c / 2] >> (c % 2 * 4)) & 15) : from_e4m3(codes[c]);
    const std::int64_t scale = first_scale + (group > 0 ? c / group * x.scale.strides[1] : 0);
    row[c] = value * load_float(x.scale.data, x.scale.dtype, scale) * global_scale;
  }
}

}  // namespace

void round_to_16_bits(std::span<float> row, Math math) {
  if (math == Math::fp16) {
    for (float& value : row) value = from_fp16(to_fp16(value));
  } else {
    for (float& value : row) value = from_bf16(to_bf16(value));
  }
}

void round_for_math(std::span<float> row, const ExpertsSpec& spec, float static_scale) {
  if (!spec.rounds_to_fp8()) {
    if (static_scale > 0) {
      for (float& value : row) value = clip(value, kE4m3Max * static_scale);
    }
    round_to_16_bits(row, spec.math);
  } else if (static_scale > 0) {
    round_to_fp8(row, static_scale);
  } else {
    const bool power_of_two = spec.has_power_of_two_scales();
    for (std::size_t first = 0; first < row.size(); first += kActivationGroup) {
      const std::span<float> group = row.subspan(first, std::min<std::size_t>(kActivationGroup, row.size() - first));
      float largest = 0;
      for (const float value : group) largest = std::max(largest, std::abs(value));
      round_to_fp8(group, activation_scale(largest, power_of_two));
    }
  }
}

void read_token(const Input& x, std::int64_t token, std::span<float> row, const ExpertsSpec& spec, float static_scale) {
  if (const auto* quantized = std::get_if<Quantized>(&x)) {
    dequantize(*quantized, token, row);
    if (!spec.rounds_to_fp8()) round_to_16_bits(row, spec.math);
    return;
  }
  const auto& plain = std::get<Tensor>(x);
  for (std::int64_t c = 0; c < std::ssize(row); ++c)
    row[c] = load_float(plain.data, plain.dtype, token * plain.strides[0] + c);
  round_for_math(row, spec, static_scale);
}

}  // namespace moesaic::cpu
