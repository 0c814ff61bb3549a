#include <fmt/format.h>

#include <cmath>
#include <set>
#include <vector>

#include "routing/backends.hpp"
#include "routing/block_routing.hpp"
#include "routing/logits_plan.hpp"
#include "support/device_test.hpp"
#include "support/tensors.hpp"

namespace moesaic::test {
namespace {

using routing::BlockRouting;
using routing::LogitsCall;

/// With 130 experts and a shared gate, these batches reach every kernel and tile.
const std::vector<int> kBatches{1, 7, 9, 33, 300, 1500, 4000, 5000};

struct Layer {
  Buffer weight;
  Buffer bias;
  Buffer shared_gate;
};

struct Computed {
  Guarded logits;
  Guarded shared_gates;
};

class Logits : public DeviceTest {
 protected:
  Buffer normal(DType dtype, const Shape& shape, float deviation = 1.0F) {
    return on_device(random_.normal(dtype, shape, deviation));
  }

  Layer layer_of(int experts, int hidden, DType dtype) {
    const float deviation = 1.0F / std::sqrt(static_cast<float>(hidden));
    return {normal(dtype, {experts, hidden}, deviation), normal(dtype, {experts}),
            normal(dtype, {1, hidden}, deviation)};
  }

  static Computed compute(const Layer& layer, const Tensor& x) {
    const std::int64_t experts = layer.weight.shape[0];
    Computed out{{DType::fp32, device(), {x.shape[0], experts}}, {DType::fp32, device(), {x.shape[0]}}};
    routing::compute_logits({.tokens = static_cast<int>(x.shape[0]),
                             .hidden = static_cast<int>(x.shape[1]),
                             .experts = static_cast<int>(experts),
                             .x = x,
                             .weight = layer.weight,
                             .bias = layer.bias,
                             .shared_gate = layer.shared_gate,
                             .logits = static_cast<float*>(out.logits.data),
                             .shared_gates = static_cast<float*>(out.shared_gates.data)},
                            {});
    EXPECT_TRUE(out.logits.guards_intact());
    EXPECT_TRUE(out.shared_gates.guards_intact());
    return out;
  }

  /// Products are of order 1 here. Rounding a weight to 16 bits would be off by 1e-4 or more.
  static void expect_reference(const Layer& layer, const Tensor& x) {
    const Computed out = compute(layer, x);
    const std::vector<float> inputs = to_floats(x);
    const std::vector<float> weight = to_floats(layer.weight);
    const std::vector<float> bias = to_floats(layer.bias);
    const std::vector<float> gate = to_floats(layer.shared_gate);
    const std::vector<float> logits = to_floats(out.logits);
    const std::vector<float> shared_gates = to_floats(out.shared_gates);
    const std::size_t hidden = gate.size();
    for (std::size_t t = 0; t < shared_gates.size(); ++t) {
      const auto dot = [&](const float* row) {
        double sum = 0;
        for (std::size_t c = 0; c < hidden; ++c) sum += double{inputs[t * hidden + c]} * row[c];
        return sum;
      };
      for (std::size_t e = 0; e < bias.size(); ++e) {
        ASSERT_NEAR(logits[t * bias.size() + e], dot(&weight[e * hidden]) + bias[e], 2e-5) << t << ", " << e;
      }
      ASSERT_NEAR(shared_gates[t], 1 / (1 + std::exp(-dot(gate.data()))), 1e-5) << t;
    }
  }

  static void expect_same_bits_in_any_batch(const Layer& layer, const Tensor& x, const std::vector<int>& batches) {
    const Computed whole = compute(layer, x);
    for (const int tokens : batches) {
      if (tokens >= x.shape[0]) continue;
      SCOPED_TRACE(fmt::format("{} of {} tokens", tokens, x.shape[0]));
      const std::int64_t first = x.shape[0] - tokens;
      const Computed part = compute(layer, x.slice(0, first, tokens));
      EXPECT_TRUE(same_bits(part.logits, whole.logits.slice(0, first, tokens)));
      EXPECT_TRUE(same_bits(part.shared_gates, whole.shared_gates.slice(0, first, tokens)));
    }
  }

  static Buffer scratch_for(std::int64_t experts, int top_k, std::int64_t tokens) {
    const auto bytes = static_cast<std::int64_t>(routing::scratch_bytes(experts, top_k, tokens));
    return Buffer::allocate(DType::u8, device(), {bytes});
  }

  Random random_{12};
};
ON_BOTH_DEVICES(Logits);

TEST_P(Logits, MatchFloat64AtRaggedSizes) {
  struct Size {
    int tokens;
    int experts;
    int hidden;
  };
  for (const auto [tokens, experts, hidden] :
       {Size{1, 1, 32}, {3, 60, 96}, {41, 17, 2880}, {2, 33, 7168}, {9, 3, 8192}, {5, 7, 8224}, {70, 1024, 32}}) {
    for (const DType dtype : {DType::bf16, DType::fp16}) {
      SCOPED_TRACE(fmt::format("{} × {} × {} in {}", tokens, experts, hidden, name_of(dtype)));
      expect_reference(layer_of(experts, hidden, dtype), normal(dtype, {tokens, hidden}));
    }
  }
}

TEST_P(Logits, WeightsOfAnotherTypeAreNotRounded) {
  for (const auto& [x, weight] : {std::pair{DType::bf16, DType::fp32},
                                  {DType::fp16, DType::fp32},
                                  {DType::bf16, DType::fp16},
                                  {DType::fp16, DType::bf16}}) {
    const Layer layer = layer_of(21, 800, weight);
    const Buffer tokens = normal(x, {19, 800});
    expect_reference(layer, tokens);
    expect_same_bits_in_any_batch(layer, tokens, kBatches);
  }
  Layer layer = layer_of(21, 96, DType::bf16);
  layer.shared_gate = normal(DType::fp32, {1, 96}, 0.1F);
  expect_reference(layer, normal(DType::bf16, {3, 96}));
}

TEST_P(Logits, BitsDoNotDependOnTheBatch) {
  const int tokens = device().is_cuda() ? kBatches.back() : 70;
  for (const DType dtype : {DType::bf16, DType::fp16}) {
    expect_same_bits_in_any_batch(layer_of(130, 544, dtype), normal(dtype, {tokens, 544}), kBatches);
  }
  // Long rows fill every warp of a cluster, and go round the ring of stages many times.
  const int long_rows = device().is_cuda() ? 300 : 3;
  expect_same_bits_in_any_batch(layer_of(129, 7168, DType::bf16), normal(DType::bf16, {long_rows, 7168}), kBatches);
}

TEST_P(Logits, RowsMayBePartOfWiderOnes) {
  Layer layer = layer_of(200, 96, DType::bf16);
  Buffer wide = normal(DType::bf16, {200, 160}, 0.1F);
  static_cast<Tensor&>(wide) = wide.slice(1, 8, 96);
  layer.weight = wide;
  const Buffer x = normal(DType::bf16, {300, 128});
  for (const int tokens : {5, 300}) expect_reference(layer, x.slice(1, 16, 96).slice(0, 0, tokens));
}

TEST_P(Logits, AChunkOfABlockIsRoutedAsItsLogitsAre) {
  const Layer layer = layer_of(24, 64, DType::bf16);
  const Buffer x = normal(DType::bf16, {20, 64});
  const Computed expected = compute(layer, x);
  const Buffer count = on_device(filled(15, DType::i32, {1}));
  const Buffer token_ids = on_device(random_.integers(DType::i64, {20}, 0, 9));
  const Tokens tokens{.ids = token_ids, .count = count};
  const Buffer scratch = scratch_for(24, 3, 9);

  for (const Router& router :
       {Router{.top_k = 3}, Router{.top_k = 3, .table = on_device(random_.integers(DType::i32, {10, 3}, 0, 23))}}) {
    const Guarded ids(DType::i32, device(), {20, 3});
    const Guarded gates(DType::fp32, device(), {20, 3});
    router.route(expected.logits, ids, gates, tokens);
    for (const BlockRouting& block :
         {BlockRouting{router, {layer.weight, layer.bias, layer.shared_gate}, x, {}, tokens},
          {router, {.shared_gate = layer.shared_gate}, x, expected.logits, tokens}}) {
      block.check(20, device());
      const routing::Choices choices = block.run(8, 9, scratch.data, {});
      routing::choose(choices.selection, {choices.ids, choices.gates}, {});
      EXPECT_TRUE(same_bits(choices.ids, ids.slice(0, 8, 9)));
      EXPECT_TRUE(same_bits(choices.gates, gates.slice(0, 8, 9)));
      EXPECT_TRUE(same_bits(choices.shared_gates.value(), expected.shared_gates.slice(0, 8, 9)));
    }
  }
}

TEST_P(Logits, A1ABlocksBadArgumentsAreRefused) {
  const Layer layer = layer_of(8, 64, DType::bf16);
  const Buffer x = normal(DType::bf16, {4, 128});
  const Buffer logits = normal(DType::fp32, {4, 9});
  const Tensor fitting = x.slice(1, 0, 64);
  const auto check = [&](const routing::GatingWeights& weights, std::optional<Tensor> input,
                         std::optional<Tensor> given = {}) {
    BlockRouting{{.top_k = 2}, weights, input, given}.check(4, device());
  };
  EXPECT_REFUSED(check({}, fitting), "router_weight", "logits");
  EXPECT_REFUSED(check({layer.weight}, {}), "16-bit x");
  EXPECT_REFUSED(check({.shared_gate = layer.shared_gate}, {}, logits), "shared_gate", "16-bit x");
  EXPECT_REFUSED(check({layer.weight}, x), "router_weight", "[8, 64]", "128");
  EXPECT_REFUSED(check({layer.weight}, x.slice(1, 1, 64)), "x", "aligned");
  EXPECT_REFUSED(check({layer.weight}, x.slice(1, 0, 64, 2)), "x", "stride");
  EXPECT_REFUSED(check({layer.weight, layer.bias.slice(0, 0, 7)}, fitting), "router_bias", "[7]", "[8]");
  EXPECT_REFUSED(check({.bias = layer.bias}, fitting), "router_bias", "router_weight");
  EXPECT_REFUSED(check({layer.weight}, fitting, logits), "logits", "[4, 9]", "[4, 8]");
}

TEST(LogitsPlan, TheTestedBatchesReachEveryKernel) {
  const Buffer gate = filled(0, DType::bf16, {1, 544});
  std::set<std::size_t> tiles;
  int spread = 0;
  for (const int tokens : kBatches) {
    const LogitsCall call{.tokens = tokens, .hidden = 544, .experts = 130, .shared_gate = gate};
    if (routing::gpu::Spread::suits(call)) {
      ++spread;
    } else {
      tiles.insert(routing::gpu::best_tile(call, 132));
    }
  }
  EXPECT_EQ(spread, 4);
  EXPECT_EQ(tiles.size(), routing::gpu::kTiles.size());
}

}  // namespace
}  // namespace moesaic::test
