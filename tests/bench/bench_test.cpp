#include "moesaic/bench.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "bench/machine.hpp"
#include "bench/matrices.hpp"
#include "bench/trial.hpp"
#include "support/device_test.hpp"
#include "support/tensors.hpp"

namespace moesaic::bench {
namespace {

using Bench = test::DeviceTest;
ON_BOTH_DEVICES(Bench);
using BenchOnGpu = test::DeviceTest;
ON_GPU(BenchOnGpu);

Model small(Format format = Format::bf16) {
  return {"small", 8, 256, 128, {.top_k = 2, .renormalize = true}, false, format};
}

/// An error of zero would mean that the output was compared with itself.
void expect_right(const Model& model, const Case& call, Device device) {
  const Layers layers(model, device);
  const Measurement measured = layers.measure(call);
  EXPECT_GT(measured.us, 0);
  EXPECT_EQ(measured.checked_rows, std::min(call.tokens, Layers::kCheckedRows));
  EXPECT_GT(measured.worst_row_error, 1e-5);
  EXPECT_LT(measured.worst_row_error, error_limit(layers.spec().math));
}

TEST_P(Bench, EveryFormatMatchesItsReference) {
  for (const char* name :
       {"bf16", "fp16", "fp8_tensor", "fp8_channel", "fp8_block", "mxfp8", "mxfp4", "nvfp4", "int4"}) {
    SCOPED_TRACE(name);
    expect_right(small(parse_format(name)), {.tokens = 9}, device());
  }
  for (const Format format : {Format::mxfp4, Format::nvfp4, Format::int4}) {
    SCOPED_TRACE(name_of(format));
    expect_right(vary(small(format), {.math = Math::fp8}), {.tokens = 9}, device());
  }
}

TEST_P(Bench, EveryOptionMatchesItsReference) {
  expect_right(vary(small(), {.ep = 4}), {.tokens = 70}, device());
  expect_right(vary(small(), {.tp = 3, .biases = true, .clamp = true}), {.tokens = 5}, device());
  expect_right(small(), {.tokens = 5, .scope = Scope::unreduced, .pattern = Pattern::one_expert}, device());
  expect_right(small(), {.tokens = 5, .pattern = Pattern::hot_tenth, .launch = {.dependent = false}}, device());
  for (const char* name : {"fp8_tensor", "fp8_token", "fp8_block", "mxfp8"}) {
    SCOPED_TRACE(name);
    expect_right(small(Format::fp8_block), {.tokens = 5, .input = parse_input_format(name)}, device());
  }
  expect_right(small(Format::nvfp4), {.tokens = 5, .input = InputFormat::nvfp4}, device());
}

TEST_P(Bench, WholeBlockMatchesItsReference) {
  Model model = small();
  model.selection_bias = model.shared_gate = model.gates_on_input = true;
  model.gated = false;
  model.activation.kind = ActivationKind::relu2;
  model.shared_intermediate = 96;
  expect_right(model, {.tokens = 7, .scope = Scope::block}, device());

  const Measurement measured = Layers(model, device()).measure({.tokens = 7, .scope = Scope::block});
  EXPECT_EQ(measured.work.bytes - measured.experts_alone.value().work.bytes, 2 * (8 * 256 + 256 + 2 * 96 * 256));
}

TEST_P(Bench, WorkCountsWhatIsReadAndMultiplied) {
  const Layers layers(small(Format::mxfp4), device());
  const double weights = 3 * 256 * 128;
  const double expert_bytes = weights / 2 + weights / 32;
  const Work one = layers.measure({.tokens = 1}).work;
  EXPECT_EQ(one.bytes, 2 * expert_bytes + 2 * 512);
  EXPECT_EQ(one.operations, 2 * 2 * weights);
  EXPECT_EQ(layers.measure({.tokens = 10, .pattern = Pattern::one_expert}).work.bytes, expert_bytes + 20 * 512);

  const Work share = Layers(vary(small(), {.ep = 4}), device()).measure({.tokens = 200}).work;
  EXPECT_NEAR(share.operations / (200 * 2 * 2 * weights), 0.25, 0.12);
}

TEST_P(Bench, NoticesALayerThatComputesSomethingElse) {
  const Model model = small();
  std::vector<RandomBlock> layers{{model, device(), 1}, {model, device(), 2}};
  layers[1].block.experts.set_activation({.limit = {0.5F}});
  const Trial trial(model, layers, {.tokens = 4});
  ASSERT_EQ(trial.replay_for_checksums(trial.record(Scope::experts, {})).size(), 4U);
  EXPECT_GT(trial.worst_row_error(spread_rows(4, 4)), 0.1);

  const std::vector<float> unwritten = trial.replay_for_checksums(Replay(Device::cpu(), [] {}));
  EXPECT_TRUE(std::ranges::all_of(unwritten, [](float sum) { return std::isnan(sum); }));
}

TEST_P(Bench, RoutingPatternsAreAsDescribed) {
  constexpr int kTokens = 2000;
  constexpr int kTopK = 5;
  constexpr int kExperts = 60;
  const auto busiest_tenth_share = [&](Pattern pattern) {
    const Buffer ids = Buffer::allocate(DType::i32, device(), {kTokens, kTopK});
    const Buffer gates = Buffer::allocate(DType::fp32, device(), {kTokens, kTopK});
    run(device(), DrawRouting{kTokens, kTokens, kTopK, kExperts, kExperts, pattern, 7,
                              static_cast<std::int32_t*>(ids.data), static_cast<float*>(gates.data)});
    const std::vector<std::int32_t> chosen = download<std::int32_t>(ids);
    const std::vector<float> weights = download<float>(gates);
    std::vector<int> load(kExperts);
    for (int first = 0; first < kTokens * kTopK; first += kTopK) {
      const std::set<int> distinct(chosen.begin() + first, chosen.begin() + first + kTopK);
      EXPECT_EQ(std::ssize(distinct), pattern == Pattern::one_expert ? 1 : kTopK);
      EXPECT_NEAR(std::accumulate(weights.begin() + first, weights.begin() + first + kTopK, 0.0), 1, 1e-5);
    }
    for (const int id : chosen) ++load.at(id);
    std::ranges::sort(load, std::greater());
    return std::accumulate(load.begin(), load.begin() + kExperts / 10, 0.0) / (kTokens * kTopK);
  };
  EXPECT_NEAR(busiest_tenth_share(Pattern::skewed), 0.2, 0.06);
  EXPECT_EQ(busiest_tenth_share(Pattern::hot_tenth), 0.5);
  EXPECT_EQ(busiest_tenth_share(Pattern::one_expert), 1);
}

TEST_P(Bench, RandomWeightsHaveTheAskedSize) {
  for (const Format format : {Format::bf16, Format::fp8_block, Format::mxfp4, Format::nvfp4, Format::int4}) {
    const Matrices matrices(encoding_of(small(format), 1024, 256), {1, 1024, 256}, device());
    matrices.draw(3, 0.125F);
    const std::vector<float> values = download<float>(matrices.gather(0, spread_rows(1024, 64)));
    const double squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
    EXPECT_NEAR(std::log2(std::sqrt(squares / static_cast<double>(values.size()))), -3, 1) << name_of(format);
  }
}

TEST_P(Bench, RefusesWhatCannotBeTimed) {
  const Layers layers(small(), device());
  EXPECT_REFUSED(layers.measure({.tokens = 0}), "tokens is 0");
  EXPECT_REFUSED(layers.measure({.scope = Scope::block, .pattern = Pattern::hot_tenth}), "routing pattern");
  Model ragged = small();
  ragged.hidden = 100;
  EXPECT_REFUSED(Layers(ragged, device()), "100", "32");
  EXPECT_REFUSED(Layers(vary(small(), {.math = Math::fp8}), device()), "fp8");
}

TEST_P(BenchOnGpu, T1CandidatesGiveTheDefaultsOutput) {
  const std::vector<Timing> timings = Layers(small(Format::fp8_block), device()).time_candidates({.tokens = 100});
  ASSERT_GT(timings.size(), 1U);
  for (const Timing& timing : timings) EXPECT_TRUE(timing.same_output && timing.us > 0);
}

TEST(BenchFloor, IsTheLargerOfReadingAndMultiplying) {
  const Ceilings ceilings{.bytes = 10, .bf16_operations = 100, .fp8_operations = 200};
  EXPECT_EQ((Work{50, 800}.floor_us(ceilings, Math::bf16)), 8);
  EXPECT_EQ((Work{50, 800}.floor_us(ceilings, Math::fp8)), 5);
  EXPECT_EQ((Work{50, 800}.floor_us({.bytes = 10}, Math::bf16)), 5);
}

TEST(BenchError, IsTheWorstRowsAndKeepsNaN) {
  const std::vector<float> wanted{3, 4, 0, 0, 6, 8};
  EXPECT_DOUBLE_EQ(worst_row_error(std::vector<float>{3, 5, 0, 0, 6, 9}, wanted, 2), 0.2);
  EXPECT_TRUE(std::isinf(worst_row_error(std::vector<float>{3, 4, 0, 1, 6, 8}, wanted, 2)));
  EXPECT_TRUE(std::isnan(worst_row_error(std::vector<float>{NAN, 4, 0, 0, 6, 9}, wanted, 2)));
  EXPECT_EQ(spread_rows(101, 3), (std::vector{0, 50, 100}));
}

TEST(BenchModels, TensorParallelSharesArePaddedToScaleBlocks) {
  EXPECT_EQ(vary(find_model("deepseek-v3"), {.tp = 8}).intermediate, find_model("deepseek-v3-tp8").intermediate);
  EXPECT_EQ(vary(find_model("gpt-oss-120b"), {.tp = 8}).intermediate, 384);
  EXPECT_EQ(vary(find_model("qwen3-235b"), {.tp = 8}).intermediate, 192);
  EXPECT_EQ(vary(find_model("qwen3-235b"), {.format = Format::fp8_block, .tp = 8}).intermediate, 256);
  EXPECT_REFUSED(vary(find_model("qwen3-30b"), {.ep = 3}), "ep is 3", "128");
  EXPECT_REFUSED(find_model("qwen3"), "qwen3-30b", "mixtral-8x7b");
}

}  // namespace
}  // namespace moesaic::bench
