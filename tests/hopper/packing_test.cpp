#include "hopper/packing.hpp"

#include <gtest/gtest.h>

#include <cstring>

#include "hopper/planning.hpp"
#include "moesaic/quantize.hpp"
#include "support/tensors.hpp"

namespace moesaic::hopper {
namespace {

struct Mode {
  Format format;
  Math math;
  QuantizeOptions options{};
};

void transfer_on_host(const ExpertsSpec& spec, const ExpertWeights& weights, const Tensor& slots, Direction direction) {
  const Transfer transfer = Transfer::of(spec, weights, slots, direction);
  codec::with_codec(spec, [&]<class Codec>(Codec) {
    for (int expert = 0; expert < spec.experts; ++expert) {
      for (const Gemm gemm : {kFirstGemm, kSecondGemm}) {
        const MatrixLayout& matrix = transfer.layout.gemms[gemm];
        for (int index = 0; index < matrix.panels; ++index) {
          const PanelTransfer<Codec> panel(transfer, expert, gemm, index);
          for (int row = 0; row < codec::kPanelRows; ++row) panel.move_row(row);
          for (int block = 0; block < matrix.blocks; ++block) panel.move_block(block, 0, 1);
        }
      }
    }
  });
}

void expect_same(const Weights& actual, const Weights& expected) {
  EXPECT_TRUE(test::same_bits(actual.data, expected.data));
  EXPECT_TRUE(!expected.scale || test::same_bits(*actual.scale, *expected.scale));
  EXPECT_TRUE(!expected.zero_point || test::same_bits(*actual.zero_point, *expected.zero_point));
}

void expect_round_trip(const Mode& mode, bool gated) {
  constexpr int kHidden = 160;
  constexpr int kIntermediate = 288;
  test::Random random(7);
  const auto projection = [&](int outputs, int inputs) {
    return quantize(random.normal(DType::bf16, {2, outputs, inputs}), mode.format, mode.options);
  };
  const auto layer = [&] {
    return std::array{projection(kIntermediate, kHidden), projection(kIntermediate, kHidden),
                      projection(kHidden, kIntermediate)};
  };
  const auto views = [&](const auto& parts) {
    return ExpertWeights{gated ? std::optional<Weights>(parts[0]) : std::nullopt, parts[1], parts[2]};
  };
  const auto source = layer();
  const auto target = layer();
  const ExpertsSpec spec = ExpertsSpec::of(views(source), {.math = mode.math});
  const test::Guarded slots(DType::u8, Device::cpu(), {2, static_cast<std::int64_t>(slot_bytes(spec))});

  transfer_on_host(spec, views(source), slots, Direction::pack);
  transfer_on_host(spec, views(target), slots, Direction::unpack);
  EXPECT_TRUE(slots.guards_intact());
  for (int i = gated ? 0 : 1; i < 3; ++i) expect_same(target[i], source[i]);
}

TEST(HopperPacking, UnpackingInvertsPacking) {
  for (const Mode& mode :
       {Mode{Format::bf16, Math::bf16}, Mode{Format::fp8_channel, Math::fp8}, Mode{Format::fp8_block, Math::fp8},
        Mode{Format::mxfp8, Math::bf16}, Mode{Format::mxfp4, Math::bf16}, Mode{Format::mxfp4, Math::fp8},
        Mode{Format::nvfp4, Math::bf16}, Mode{Format::nvfp4, Math::fp8, {.group = 32}},
        Mode{Format::int4, Math::bf16, {.group = 32, .zero_points = true}}}) {
    for (const bool gated : {true, false}) {
      SCOPED_TRACE(testing::Message() << name_of(mode.format) << " as " << name_of(mode.math) << ", gated " << gated);
      expect_round_trip(mode, gated);
    }
  }
}

TEST(HopperPacking, AddsLittleToTheCheckpointsBytes) {
  struct Case {
    Format format;
    Math math;
    int group;
    int hidden;
    int intermediate;
    double bytes_per_weight;
    double limit;
  };
  for (const Case& c : {Case{Format::bf16, Math::bf16, 0, 2048, 512, 2.0, 1.02},
                        Case{Format::fp8_block, Math::fp8, 128, 7168, 256, 1.0, 1.02},
                        Case{Format::fp8_channel, Math::fp8, 0, 7168, 256, 1.0, 1.02},
                        Case{Format::nvfp4, Math::bf16, 16, 7168, 256, 0.5625, 1.02},
                        Case{Format::mxfp4, Math::bf16, 32, 7168, 256, 0.53125, 1.02},
                        Case{Format::int4, Math::bf16, 128, 2048, 768, 0.515625, 1.02},
                        Case{Format::mxfp4, Math::bf16, 32, 2880, 2880, 0.53125, 1.05},
                        Case{Format::mxfp4, Math::fp8, 32, 2880, 2880, 0.53125, 1.05}}) {
    const ExpertsSpec spec{.experts = 1,
                           .hidden = c.hidden,
                           .intermediate = c.intermediate,
                           .format = c.format,
                           .math = c.math,
                           .group = c.group};
    EXPECT_LE(slot_bytes(spec), c.limit * c.bytes_per_weight * 3 * c.hidden * c.intermediate) << name_of(c.format);
  }
}

}  // namespace
}  // namespace moesaic::hopper
