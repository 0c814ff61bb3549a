#include "moesaic/block.hpp"

#include <cmath>
#include <numeric>

#include "core/reference.hpp"
#include "moesaic/limits.hpp"
#include "moesaic/quantize.hpp"

namespace moesaic::test {
namespace {

/// x · weightᵀ, as float32 [T, rows of weight].
Buffer product(const Tensor& x, const Tensor& weight) {
  const Matrix inputs = values_of(x);
  const Matrix weights = values_of(weight);
  const std::int64_t width = x.shape[1];
  std::vector<float> result;
  for (auto token = inputs.begin(); token != inputs.end(); token += width) {
    for (auto row = weights.begin(); row != weights.end(); row += width) {
      result.push_back(static_cast<float>(std::inner_product(token, token + width, row, 0.0)));
    }
  }
  return from_floats(result, DType::fp32, {x.shape[0], weight.shape[0]});
}

/// A random block, and its definition.
struct Model {
  Model(const Config& config, const std::optional<Config>& shared_config, bool gated_shared, Device device)
      : routed(config), block{{.top_k = 3, .renormalize = true}, routed.on(device)} {
    Random random(4);
    const auto gating = [&](std::int64_t rows) {
      return Buffer::copy_of(random.normal(DType::bf16, {rows, config.hidden}, 0.1F), device);
    };
    block.router_weight = gating(config.options.total_experts.value_or(config.experts));
    if (shared_config) block.shared = shared.emplace(*shared_config).on(device);
    if (gated_shared) block.shared_gate = gating(1);
  }

  [[nodiscard]] Matrix expected(const Tensor& x, const ReferenceOptions& options = {}) const {
    const std::int64_t tokens = x.shape[0];
    const Shape choices{tokens, block.router.top_k};
    Batch batch{to_host(x), filled(0, DType::i32, choices), filled(0, DType::fp32, choices)};
    block.router.route(product(x, *block.router_weight), batch.ids, batch.gates);
    Matrix y = reference(routed, batch, options);
    if (!shared) return y;

    std::vector<float> gates(tokens, 1);
    if (block.shared_gate) {
      gates = to_floats(product(x, *block.shared_gate));
      for (float& gate : gates) gate = 1 / (1 + std::exp(-gate));
    }
    const Matrix added =
        reference(*shared, {batch.x, filled(0, DType::i32, {tokens, 1}), from_floats(gates, DType::fp32, {tokens, 1})});
    std::ranges::transform(y, added, y.begin(), std::plus{});
    return y;
  }

  [[nodiscard]] Buffer run(const BlockInput& input) const {
    const Device device = block.experts.device();
    const std::int64_t tokens = input.x ? input.x->shape[0] : input.quantized->data.shape[0];
    const DirtyWorkspace dirty(device, block.workspace_bytes(tokens));
    const Guarded out(DType::bf16, device, {tokens, routed.config.hidden});
    block.forward(input, out, dirty.workspace);
    EXPECT_TRUE(out.guards_intact());
    return to_host(out);
  }

  Layer routed;
  std::optional<Layer> shared;
  Block block;
};

class Blocks : public DeviceTest {
 protected:
  static Buffer tokens(int count, int hidden = 160) {
    return on_device(Random(6).normal(DType::bf16, {count, hidden}));
  }

  /// No shared expert; ones that run among the routed experts; ones that run before them.
  static std::vector<Model> models() {
    const auto routed = [](Mode mode) { return Config{.mode = mode, .experts = 7, .biases = true}; };
    const auto shared = [](Mode mode, int width) {
      return Config{.mode = mode, .experts = 1, .intermediate = width, .biases = true, .seed = 7};
    };
    Config shard = routed(kBf16);
    shard.options = {.first_expert = 3, .total_experts = 12};
    Config llama = routed(kBf16);
    llama.options.gates_on_input = true;
    return {{routed(kBf16), {}, false, device()},
            {routed(kBf16), shared(kBf16, 96), true, device()},
            {routed(kFp8Block), shared(kFp8Block, 96), false, device()},
            {shard, shared(kBf16, 96), false, device()},
            {routed(kMxfp4), shared(kBf16, 224), true, device()},
            {routed(kFp8Static), shared(kFp8Static, 96), false, device()},
            {llama, shared(kBf16, 96), false, device()}};
  }

  static std::string text_of(const Model& model) {
    return model.routed.config.text() + (model.shared ? "; shared " + model.shared->config.text() : "");
  }
};
ON_BOTH_DEVICES(Blocks);

TEST_P(Blocks, MatchTheDefinitionAtAnyBatchSize) {
  for (const Model& model : models()) {
    SCOPED_TRACE(text_of(model));
    const Buffer x = tokens(200);
    const Buffer out = model.run({x});
    EXPECT_TRUE(matches(out, model.expected(x), model.routed.config));
    for (const int count : {0, 1, 3, 17}) {
      EXPECT_TRUE(same_bits(model.run({x.slice(0, 0, count)}), out.slice(0, 0, count))) << count << " tokens";
    }
    const Buffer logits = on_device(product(x, *model.block.router_weight));
    EXPECT_TRUE(matches(model.run({.x = x, .logits = logits}), model.expected(x), model.routed.config));

    model.block.forward({x}, x, Workspace(device(), model.block.workspace_bytes(200)));
    EXPECT_TRUE(same_bits(x, out)) << "in place";
  }
}

TEST_P(Blocks, PaddingRowsGiveZerosAndChangeNothingQ2) {
  for (const Model& model : models()) {
    for (const auto& [padded, real] : {std::pair{4, 1}, {8, 0}, {200, 131}}) {
      SCOPED_TRACE(text_of(model) + ", T=" + std::to_string(padded));
      const Buffer x = tokens(padded);
      const Buffer clean = model.run({x});
      copy(filled(NAN, DType::bf16, {padded - real, 160}), x.slice(0, real, padded - real));
      const Buffer count = on_device(filled(static_cast<float>(real), DType::i32, {1}));
      const Buffer out = model.run({.x = x, .tokens = {.count = count}});
      EXPECT_TRUE(same_bits(out.slice(0, 0, real), clean.slice(0, 0, real)));
      EXPECT_THAT(to_floats(out.slice(0, real, padded - real)), ::testing::Each(0.0F));
    }
  }
}

TEST_P(Blocks, RoutedExpertsReadTheQuantizedInput) {
  const Model model({.mode = kMxfp4, .experts = 7}, Config{.experts = 1, .seed = 7}, true, device());
  const Buffer x = tokens(30);
  const Owned<Quantized> quantized = quantize(x, InputFormat::nvfp4);
  EXPECT_TRUE(matches(model.run({x, quantized}), model.expected(x, {.quantized = &quantized}), model.routed.config));
  EXPECT_REFUSED(model.run({.quantized = quantized}), "x");
}

TEST_P(Blocks, SharedExpertBesideTheLargestTopKR6) {
  Model model({.experts = 40, .hidden = 64, .intermediate = 32},
              Config{.experts = 1, .hidden = 64, .intermediate = 32, .seed = 7}, false, device());
  const Buffer x = tokens(5, 64);
  for (const int top_k : {limits::kMaxTopK - 1, limits::kMaxTopK}) {
    model.block.router.top_k = top_k;
    EXPECT_TRUE(matches(model.run({x}), model.expected(x), model.routed.config)) << "top_k " << top_k;
  }
}

TEST_P(Blocks, LongBatchesRunInChunks) {
  constexpr int kTokens = limits::kChunkTokens + 50;
  const Buffer x = tokens(kTokens, 32);
  const Buffer count = on_device(filled(kTokens - 10, DType::i32, {1}));
  for (const int shared_width : {32, 64}) {
    const Model model({.hidden = 32, .intermediate = 32},
                      Config{.experts = 1, .hidden = 32, .intermediate = shared_width, .seed = 7}, true, device());
    const Buffer out = model.run({.x = x, .tokens = {.count = count}});
    EXPECT_TRUE(same_bits(out.slice(0, kTokens - 100, 90), model.run({x.slice(0, kTokens - 100, 90)})));
    EXPECT_THAT(to_floats(out.slice(0, kTokens - 10, 10)), ::testing::Each(0.0F));
  }
}

TEST_P(Blocks, PartsThatDoNotFitAreRefusedA1W2) {
  const Model model({.experts = 7}, Config{.experts = 1}, true, device());
  const auto check_after = [&](const std::function<void(Block&)>& edit) {
    Block block = model.block;
    edit(block);
    block.check();
  };
  EXPECT_REFUSED(check_after([](Block& b) { b.router_weight = tokens(9); }), "router_weight covers 9", "total_experts");
  EXPECT_REFUSED(check_after([](Block& b) { b.router_weight = tokens(7, 96); }), "router_weight", "160");
  EXPECT_REFUSED(check_after([](Block& b) { b.router.top_k = 8; }), "top_k", "8");
  EXPECT_REFUSED(check_after([](Block& b) { b.shared.reset(); }), "shared_gate");
  EXPECT_REFUSED(check_after([](Block& b) { b.shared = b.experts; }), "shared holds 7");
  EXPECT_REFUSED(check_after([](Block& b) { b.shared = Layer({.experts = 1, .hidden = 96}).on(device()); }), "96",
                 "160");

  const Buffer x = tokens(8);
  const Workspace workspace(device(), model.block.workspace_bytes(8));
  EXPECT_REFUSED(model.block.forward({}, x, workspace), "needs x");
  EXPECT_REFUSED(model.block.forward({.x = x, .logits = tokens(8, 9)}, x, workspace), "logits", "9");
  EXPECT_REFUSED(model.block.forward({x}, x, Workspace(device(), model.block.workspace_bytes(8) - 1)), "workspace");
}

}  // namespace
}  // namespace moesaic::test
