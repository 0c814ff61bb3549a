#include "moesaic/quantize.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <vector>

#include "moesaic/experts.hpp"
#include "quantize/reference.hpp"
#include "support/device_test.hpp"
#include "support/tensors.hpp"

namespace moesaic::test {
namespace {

using ::testing::Each;

/// The scale that a block with this largest magnitude must have, before rounding; the second argument is the
/// largest magnitude of its whole matrix.
using Rule = std::function<double(double, double)>;

double power_above(double value) { return std::exp2(std::ceil(std::log2(value))); }

struct WeightCase {
  Format format;
  QuantizeOptions options;
  int group;  ///< 0 for a whole row
  Rule scale;
  double scale_precision = 3e-7;
};

const std::vector<WeightCase>& weight_cases() {
  constexpr double kE4m3Precision = 1.0 / 16;
  constexpr double kBf16Precision = 1.0 / 256;
  static const std::vector<WeightCase> cases{
      {Format::fp8_tensor, {}, 0, [](double, double whole) { return whole / 448; }},
      {Format::fp8_channel, {}, 0, [](double amax, double) { return amax / 448; }},
      {Format::fp8_block, {}, 128, [](double amax, double) { return amax / 448; }},
      {Format::fp8_block, {.power_of_two_scales = true}, 128, [](double a, double) { return power_above(a / 448); }},
      {Format::mxfp8, {}, 32, [](double amax, double) { return power_above(amax / 448); }},
      {Format::mxfp4, {}, 32, [](double amax, double) { return power_above(amax / 6); }},
      {Format::nvfp4, {}, 16, [](double amax, double) { return amax / 6; }, kE4m3Precision},
      {Format::nvfp4, {.group = 32}, 32, [](double amax, double) { return amax / 6; }, kE4m3Precision},
      {Format::int4, {}, 128, [](double amax, double) { return amax / 7; }, kBf16Precision},
      {Format::int4, {.group = 32}, 32, [](double amax, double) { return amax / 7; }, kBf16Precision},
      {Format::int4, {.group = 64, .zero_points = true}, 64, nullptr},
  };
  return cases;
}

struct InputCase {
  InputFormat format;
  QuantizeInputOptions options;
  WeightCase as_weights;
};

const std::vector<InputCase>& input_cases() {
  static const std::vector<InputCase> cases{
      {InputFormat::fp8_tensor, {}, weight_cases()[0]},
      {InputFormat::fp8_tensor, {.static_scale = 0x1p-8F}, {Format::fp8_tensor, {}, 0, [](auto...) { return 0x1p-8; }}},
      {InputFormat::fp8_token,
       {},
       {Format::fp8_channel, {}, 0, [](double amax, double) { return std::max(amax, 1.0 / 512) / 448; }}},
      {InputFormat::fp8_block,
       {},
       {Format::mxfp8, {}, 128, [](double amax, double) { return std::max(amax, 1e-4) / 448; }}},
      {InputFormat::fp8_block,
       {.power_of_two_scales = true},
       {Format::mxfp8, {}, 128, [](double amax, double) { return power_above(std::max(amax, 1e-4) / 448); }}},
      {InputFormat::mxfp8, {}, weight_cases()[4]},
      {InputFormat::nvfp4, {}, weight_cases()[6]},
      {InputFormat::nvfp4, {.static_scale = 0.01F}, weight_cases()[6]},
  };
  return cases;
}

/// Activations are stored as one matrix of weights is.
Decoded decode(const Quantized& x, const WeightCase& like) {
  const Tensor scale = like.format == Format::fp8_tensor ? x.scale : x.scale.unsqueeze(0);
  return test::decode({x.data.unsqueeze(0), like.format, scale, x.global_scale}, like.group);
}

std::vector<double> codes_of(Format format) {
  std::vector<double> codes;
  for (int code = 0; code < 256; ++code) {
    if (format == Format::int4) {
      if (code < 16) codes.push_back(code - 8);
    } else if (format == Format::mxfp4 || format == Format::nvfp4) {
      if (code < 16) codes.push_back(e2m1_value(code));
    } else if (code % 128 != 127) {
      codes.push_back(e4m3_value(code));
    }
  }
  std::ranges::sort(codes);
  return codes;
}

/// Every scale follows the rule, and every code is the nearest one under its scale.
void expect_quantized(const Tensor& source, const Decoded& decoded, const WeightCase& c) {
  const std::vector<float> values = to_floats(source);
  ASSERT_EQ(decoded.codes.size(), values.size());
  const std::int64_t columns = source.sizes().back();
  const std::int64_t size = source.shape[source.rank - 2] * columns;
  const std::int64_t block_rows = c.format == Format::fp8_block ? c.group : 1;
  const auto block_of = [&](std::int64_t i) {
    return i / size * size + i % size / columns / block_rows * columns + (c.group == 0 ? 0 : i % columns / c.group);
  };
  std::vector<double> high(values.size());
  std::vector<double> low(values.size());
  std::vector<double> whole(values.size() / size);
  for (std::int64_t i = 0; i < std::ssize(values); ++i) {
    high[block_of(i)] = std::max<double>(high[block_of(i)], values[i]);
    low[block_of(i)] = std::min<double>(low[block_of(i)], values[i]);
    whole[i / size] = std::max<double>(whole[i / size], std::abs(values[i]));
  }

  const std::vector<double> codes = codes_of(c.format);
  for (std::int64_t i = 0; i < std::ssize(values); ++i) {
    const double exact = values[i] / decoded.scales[i];
    if (c.options.zero_points) {
      const double step = (high[block_of(i)] - low[block_of(i)]) / 15;
      ASSERT_NEAR(decoded.scales[i], step, step / 256) << i;
      // Half a step, and at the ends of the range 15 steps that were each rounded to bf16.
      ASSERT_NEAR(decoded.codes[i], exact, 0.5 + 15.0 / 256) << i;
      continue;
    }
    const double scale = c.scale(std::max(high[block_of(i)], -low[block_of(i)]), whole[i / size]);
    ASSERT_NEAR(decoded.scales[i], scale, scale * c.scale_precision) << i;
    const auto above = std::lower_bound(codes.begin() + 1, codes.end() - 1, exact);
    const double least_error = std::min(std::abs(*above - exact), std::abs(*(above - 1) - exact));
    ASSERT_LE(std::abs(decoded.codes[i] - exact), least_error + 5e-7 * std::abs(exact)) << i;
  }
}

class Quantize : public DeviceTest {
 protected:
  /// Rows differ in size by up to 16 times, so that a scale in the wrong place shows.
  Buffer uneven(DType dtype, const Shape& shape) {
    std::vector<float> values = to_floats(random_.normal(DType::fp32, shape));
    for (std::size_t i = 0; i < values.size(); ++i) values[i] /= static_cast<float>(1 + i / shape.back() * 7 % 16);
    return on_device(from_floats(values, dtype, shape));
  }

  /// Gate, up and down with biases and input scales.
  OwnedWeights layer_of(const WeightCase& c, int hidden, int width) {
    OwnedWeights layer;
    const auto projection = [&](int outputs, int inputs) {
      Owned<Weights> made = quantize(uneven(DType::bf16, {2, outputs, inputs}), c.format, c.options);
      made.bias = made.buffers.emplace_back(uneven(DType::bf16, {2, outputs}));
      if (c.format == Format::fp8_tensor) {
        made.input_scale = made.buffers.emplace_back(on_device(random_.uniform(DType::fp32, {2}, 1, 2)));
      }
      layer.buffers.insert(layer.buffers.end(), made.buffers.begin(), made.buffers.end());
      return static_cast<Weights>(made);
    };
    layer.gate = projection(width, hidden);
    layer.up = projection(width, hidden);
    layer.down = projection(hidden, width);
    return layer;
  }

  Random random_{13};
};
ON_BOTH_DEVICES(Quantize);

TEST_P(Quantize, WeightsToEveryFormat) {
  const Buffer dense = uneven(DType::bf16, {2, 131, 160});
  const Buffer transposed = uneven(DType::fp32, {2, 288, 5});
  for (const WeightCase& c : weight_cases()) {
    SCOPED_TRACE(fmt::format("{} in groups of {}", name_of(c.format), c.group));
    for (const Tensor& source : {Tensor(dense), transposed.transpose(1, 2)}) {
      expect_quantized(source, test::decode(quantize(source, c.format, c.options), c.group), c);
    }
  }
  const Buffer wide = uneven(DType::fp32, {2, 3, 32});
  for (const auto& [format, dtype] : {std::pair{Format::bf16, DType::bf16}, {Format::fp16, DType::fp16}}) {
    EXPECT_TRUE(same_bits(quantize(wide, format).data, from_floats(to_floats(wide), dtype, {2, 3, 32})));
  }
}

TEST_P(Quantize, Nvfp4GlobalScalesSuitTheirMath) {
  const Buffer weights = on_device(filled(1344, DType::bf16, {1, 2, 32}));
  EXPECT_THAT(to_floats(quantize(weights, Format::nvfp4).global_scale.value()), Each(0.5F));
  EXPECT_THAT(to_floats(quantize(weights, Format::nvfp4, {.group = 32}).global_scale.value()), Each(3.0F));
}

TEST_P(Quantize, ActivationsToEveryFormat) {
  const Buffer wide = uneven(DType::fp16, {9, 400});
  const Tensor x = wide.slice(1, 1, 352);
  const Buffer tiny = on_device(random_.normal(DType::bf16, {2, 160}, 1e-6F));
  for (const InputCase& c : input_cases()) {
    SCOPED_TRACE(name_of(c.format));
    expect_quantized(x, decode(quantize(x, c.format, c.options), c.as_weights), c.as_weights);
    if (c.options.static_scale) continue;
    expect_quantized(tiny, decode(quantize(tiny, c.format, c.options), c.as_weights), c.as_weights);
    EXPECT_EQ(quantize(x.slice(0, 0, 0), c.format, c.options).data.count(), 0);
  }
}

TEST_P(Quantize, Q1ZerosGiveZerosAndFiniteScales) {
  const auto expect_zeros = [](const Decoded& decoded, std::size_t count) {
    for (std::size_t i = 0; i < count; ++i) {
      ASSERT_EQ(decoded.codes[i], 0) << i;
      ASSERT_TRUE(std::isfinite(decoded.scales[i])) << i;
    }
  };
  // One expert is all zeros, and so is the first row of the other.
  std::vector<float> values(4 * 128);
  std::fill(values.begin() + 3 * 128, values.end(), 1.0F);
  const Buffer weights = on_device(from_floats(values, DType::bf16, {2, 2, 128}));
  for (const WeightCase& c : weight_cases()) {
    expect_zeros(test::decode(quantize(weights, c.format, c.options), c.group), 3 * 128);
  }
  for (const InputCase& c : input_cases()) {
    expect_zeros(decode(quantize(weights.select(0, 0), c.format, c.options), c.as_weights), 2 * 128);
    expect_zeros(decode(quantize(weights.select(0, 1), c.format, c.options), c.as_weights), 128);
  }
}

TEST_P(Quantize, AValueThatIsNotFiniteDoesNotBecomeOne) {
  for (const float broken : {NAN, -INFINITY}) {
    std::vector<float> values(128, 1.0F);
    values[77] = broken;
    const Buffer weights = on_device(from_floats(values, DType::fp32, {1, 1, 128}));
    for (const WeightCase& c : weight_cases()) {
      EXPECT_TRUE(std::isnan(test::decode(quantize(weights, c.format, c.options), c.group).value(77)));
    }
  }
}

TEST_P(Quantize, Q2PaddingRowsCountAsZeros) {
  std::vector<float> values = to_floats(uneven(DType::bf16, {5, 64}));
  const Buffer count = on_device(filled(3, DType::i32, {1}));
  std::fill(values.begin() + 3 * 64, values.end(), 0.0F);
  const Buffer clean = on_device(from_floats(values, DType::bf16, {5, 64}));
  std::fill(values.begin() + 3 * 64, values.end(), 1e30F);
  values.back() = NAN;
  const Buffer dirty = on_device(from_floats(values, DType::bf16, {5, 64}));
  for (InputCase c : input_cases()) {
    const Owned<Quantized> expected = quantize(clean, c.format, c.options);
    c.options.token_count = count;
    const Owned<Quantized> padded = quantize(dirty, c.format, c.options);
    for (std::size_t i = 0; i < expected.buffers.size(); ++i) {
      EXPECT_TRUE(same_bits(padded.buffers[i], expected.buffers[i]));
    }
  }
}

TEST_P(Quantize, WritesOnlyTheCallersTensors) {
  const Buffer weights = uneven(DType::bf16, {3, 5, 96});
  for (const WeightCase& c : weight_cases()) {
    Weights out = quantized_layout(weights, c.format, c.options);
    std::vector<Guarded> memory;
    const auto place = [&](Tensor& tensor) {
      tensor = memory.emplace_back(tensor.dtype, tensor.device, Shape(tensor.sizes().begin(), tensor.sizes().end()));
    };
    place(out.data);
    for (std::optional<Tensor>* part : {&out.scale, &out.global_scale, &out.zero_point}) {
      if (*part) place(**part);
    }
    quantize(weights, out, c.options);
    const Owned<Weights> expected = quantize(weights, c.format, c.options);
    for (std::size_t i = 0; i < memory.size(); ++i) {
      EXPECT_TRUE(memory[i].guards_intact());
      EXPECT_TRUE(same_bits(memory[i], expected.buffers.at(i)));
    }
  }
}

TEST_P(Quantize, A1BadArgumentsAreRefused) {
  const Buffer weights = uneven(DType::bf16, {2, 4, 64});
  const Tensor x = weights.select(0, 0);
  EXPECT_REFUSED(quantize(x, Format::mxfp4), "weights", "[4, 64]");
  EXPECT_REFUSED(quantize(weights.slice(2, 0, 48), Format::mxfp4), "48", "32");
  EXPECT_REFUSED(quantize(weights, Format::int4, {.group = 48}), "group is 48", "64");
  EXPECT_REFUSED(quantize(weights, Format::fp8_tensor, {.group = 32}), "no groups");
  EXPECT_REFUSED(quantize(weights, Format::nvfp4, {.zero_points = true}), "zero_points", "int4", "nvfp4");
  EXPECT_REFUSED(quantize(x, InputFormat::mxfp8, {.static_scale = 1.0F}), "static_scale", "mxfp8");
  EXPECT_REFUSED(quantize(x, InputFormat::fp8_tensor, {.static_scale = 0.0F}), "static_scale is 0");
  const Owned<Weights> out = quantize(weights, Format::int4);
  EXPECT_REFUSED(quantize(out.data, Format::mxfp4), "weights", "uint8");
  EXPECT_REFUSED(quantize(weights, out, {.group = 32}), "out.scale", "[2, 4, 1]", "[2, 4, 2]");
  EXPECT_REFUSED(quantize(weights, out, {.zero_points = true}), "out.zero_point");

  const OwnedWeights layer = layer_of(weight_cases()[0], 32, 64);
  EXPECT_REFUSED(shard(layer, {2, 2}), "rank is 2", "1");
  EXPECT_REFUSED(shard(layer, {0, 0}), "ranks is 0");
  EXPECT_REFUSED(shard(layer, {0, 2}, layer), "out.gate.data", "[2, 32, 32]");
}

/// `part` holds the channels of `whole` from `first` on, and then zeros. Both are [2, before, channels, after].
void expect_share(const std::function<double(std::size_t)>& part, const std::function<double(std::size_t)>& whole,
                  const Shape& part_shape, std::int64_t whole_width, std::int64_t first) {
  const std::int64_t width = part_shape[1];
  const std::int64_t after = part_shape[2];
  for (std::int64_t i = 0; i < 2 * part_shape[0] * width * after; ++i) {
    const std::int64_t channel = first + i / after % width;
    const std::int64_t source = (i / after / width * whole_width + channel) * after + i % after;
    ASSERT_EQ(part(i), channel < whole_width ? whole(source) : 0.0) << i;
  }
}

TEST_P(Quantize, Q4EveryWeightOfAShardKeepsItsValue) {
  constexpr int kHidden = 128;
  std::vector<WeightCase> cases = weight_cases();
  cases.push_back({Format::bf16, {}, 0, nullptr});
  for (const WeightCase& c : cases) {
    const int width = c.options.zero_points ? 192 : 160;
    const OwnedWeights layer = layer_of(c, kHidden, width);
    const auto reader = [&](const Weights& weights) {
      return [decoded = test::decode(weights, c.group)](std::size_t i) { return decoded.value(i); };
    };
    const auto bias_reader = [](const Weights& weights) {
      return [values = values_of(weights.bias.value())](std::size_t i) { return values[i]; };
    };
    for (const Shard part : {Shard{0, 1}, {0, 2}, {1, 2}, {3, 4}}) {
      SCOPED_TRACE(fmt::format("{} in groups of {}, rank {} of {}", name_of(c.format), c.group, part.rank, part.ranks));
      const OwnedWeights share = shard(layer, part);
      const int step = part.ranks == 1 ? 1 : std::max(c.group, 32);
      const int own = (width + part.ranks * step - 1) / (part.ranks * step) * step;
      const int first = part.rank * own;
      ASSERT_EQ(ExpertsSpec::of(share, {}).intermediate, own);
      expect_share(reader(*share.gate), reader(*layer.gate), {1, own, kHidden}, width, first);
      expect_share(reader(share.up), reader(layer.up), {1, own, kHidden}, width, first);
      expect_share(reader(share.down), reader(layer.down), {kHidden, own, 1}, width, first);
      expect_share(bias_reader(share.up), bias_reader(layer.up), {1, own, 1}, width, first);
      ASSERT_EQ(share.down.bias.has_value(), part.rank == 0);
      EXPECT_TRUE(!share.down.bias || same_bits(*share.down.bias, *layer.down.bias));
      EXPECT_TRUE(!layer.up.input_scale || same_bits(share.up.input_scale.value(), *layer.up.input_scale));
    }
  }
}

}  // namespace
}  // namespace moesaic::test
