// Activations, routing in all its forms, and the shapes of a call.

#include <climits>
#include <cmath>
#include <numeric>

#include "core/reference.hpp"
#include "moesaic/limits.hpp"

namespace moesaic::test {
namespace {

template <class T>
std::span<T> elements(const Tensor& host) {
  return {static_cast<T*>(host.data), static_cast<std::size_t>(host.count())};
}

/// Small batches take other paths than large ones.
constexpr std::array kBatchSizes{6, 300};

using Forward = DeviceTest;
ON_BOTH_DEVICES(Forward);

TEST_P(Forward, EveryActivation) {
  using enum ActivationKind;
  for (const ActivationKind kind : {silu, silu_step, gelu, gelu_tanh, relu, relu2, identity, situ}) {
    for (const bool gated : {true, false}) {
      Activation tuned{.kind = kind, .limit = {0.5F, 1, 1.5F, INFINITY}};
      if (kind == silu || kind == silu_step || kind == situ) tuned.alpha = {1.7F};
      if (gated) tuned.beta = {0.5F, 1, 1.5F, 2};
      for (const Activation& activation : {Activation{kind}, tuned}) {
        // FP16 is exact enough to tell gelu from its neighbours.
        const Layer layer({.mode = {Format::fp16, Math::fp16}, .gated = gated, .options = {activation}});
        const Experts experts = layer.on(device());
        const Batch batch = Batch::random(layer.config, 130, 2);
        const Buffer out = run(experts, batch);
        EXPECT_TRUE(matches(out, reference(layer, batch), layer.config));
        EXPECT_TRUE(same_bits(run(experts, batch.rows(0, 5)), out.slice(0, 0, 5))) << layer.config.text();
      }
    }
  }
}

TEST_P(Forward, StepActivationClampsAtSevenByDefault) {
  const Layer layer({.options = {.activation = {ActivationKind::silu_step}}});
  Batch batch = Batch::random(layer.config, 20, 2);
  batch.x = Random(5).normal(DType::bf16, {20, layer.config.hidden}, 10);
  EXPECT_TRUE(computes(layer, batch, device()));
}

TEST_P(Forward, AnyExpertCountAndTopKR6) {
  for (const auto& [count, top_k] : {std::pair{1, 1}, {3, 3}, {60, 6}, {160, 10}, {1024, 32}, {2, 32}}) {
    const Layer layer({.experts = count, .hidden = 64, .intermediate = 32});
    const Experts experts = layer.on(device());
    for (const int tokens : {1, 9, 300}) {
      const Batch batch = Batch::random(layer.config, tokens, top_k);
      const Buffer out = run(experts, batch);
      EXPECT_TRUE(matches(out, reference(layer, batch), layer.config)) << "top_k " << top_k;
      EXPECT_TRUE(same_bits(run_unreduced(experts, batch), out)) << count << " experts, top_k " << top_k;
    }
  }
}

TEST_P(Forward, EveryChoiceOnOneExpertR2G1) {
  for (const Mode& mode : {kBf16, kFp8Block}) {
    const Layer layer({.mode = mode, .experts = 8});
    for (const int tokens : kBatchSizes) {
      Batch batch = Batch::random(layer.config, tokens, 4);
      batch.ids = filled(5, DType::i32, {tokens, 4});
      EXPECT_TRUE(computes(layer, batch, device()));
    }
  }
}

TEST_P(Forward, RowCountsAroundEveryTileEdgeG1G4) {
  const std::vector<int> counts{0, 1, 8, 9, 17, 33, 0, 49, 65, 97, 128, 129, 161, 192, 193, 257, 385};
  std::vector<float> ids;
  for (std::size_t expert = 0; expert < counts.size(); ++expert) ids.insert(ids.end(), counts[expert], float(expert));
  std::shuffle(ids.begin(), ids.end(), std::mt19937(1));
  for (const Mode& mode : {kBf16, kFp8Block, kMxfp4}) {
    const Layer layer({.mode = mode, .experts = static_cast<int>(counts.size())});
    Batch batch = Batch::random(layer.config, static_cast<int>(ids.size()), 1);
    batch.ids = from_floats(ids, DType::i32, {std::ssize(ids), 1});
    EXPECT_TRUE(computes(layer, batch, device()));
  }
}

TEST_P(Forward, IdsThatAreNotHereAddNothingR3G7) {
  for (const Mode& mode : {kBf16, kFp8Block}) {
    const Layer layer({.mode = mode, .biases = true, .options = {.first_expert = 4, .total_experts = 12}});
    const Experts experts = layer.on(device());
    for (const int tokens : kBatchSizes) {
      Batch batch = Batch::random(layer.config, tokens, 3);
      const auto ids = elements<std::int32_t>(batch.ids);
      std::ranges::copy(std::array{-1, 12, 3, 8, 4, 7}, ids.begin());
      for (std::size_t i = 0; i < ids.size(); ++i) {
        if (ids[i] < 4 || ids[i] >= 8) elements<float>(batch.gates)[i] = NAN;
      }
      const Buffer out = run(experts, batch);
      EXPECT_TRUE(matches(out, reference(layer, batch), layer.config));
      EXPECT_TRUE(same_bits(run_unreduced(experts, batch), out));
      EXPECT_FALSE(experts.status().bad_ids);

      for (const int garbage : {13, -2, INT_MAX, INT_MIN}) {
        ids[0] = garbage;
        EXPECT_TRUE(same_bits(run(experts, batch), out)) << garbage;
        EXPECT_TRUE(experts.status().bad_ids) << garbage;
        EXPECT_FALSE(experts.status().bad_ids) << "reading clears it";
      }

      batch.ids = filled(-1, DType::i32, {tokens, 3});
      EXPECT_THAT(to_floats(run(experts, batch)), ::testing::Each(0.0F));
      EXPECT_THAT(to_floats(run_unreduced(experts, batch)), ::testing::Each(0.0F));
    }
  }
}

TEST_P(Forward, WideIdsAreNotTruncatedR3) {
  const Layer layer({});
  Batch batch = Batch::random(layer.config, 9, 2);
  batch.ids = from_floats(to_floats(batch.ids), DType::i64, {9, 2});
  std::ranges::copy(std::array{(std::int64_t{1} << 32) + 1, INT64_MIN, INT64_MAX},
                    elements<std::int64_t>(batch.ids).begin());
  EXPECT_TRUE(computes(layer, batch, device()));
}

TEST_P(Forward, EveryFormOfRoutingGivesTheSameBitsA2A4) {
  const Layer layer({.experts = 5});
  const Experts experts = layer.on(device());
  for (const int tokens : kBatchSizes) {
    const Shape shape{tokens, 3};
    Batch batch = Batch::random(layer.config, tokens, 3);
    elements<std::int32_t>(batch.ids)[1] = -1;
    const Buffer bf16_gates = from_floats(to_floats(batch.gates), DType::bf16, shape);
    batch.gates = from_floats(to_floats(bf16_gates), DType::fp32, shape);
    const Buffer expected = run(experts, batch);
    const Batch moved = batch.on(device());
    const auto gives = [&](const Routing& routing) {
      return same_bits(run(experts, moved.x, routing, DType::bf16), expected);
    };

    EXPECT_TRUE(gives({moved.ids, on_device(bf16_gates)}));
    EXPECT_TRUE(gives({on_device(from_floats(to_floats(batch.ids), DType::i64, shape)),
                       on_device(from_floats(to_floats(bf16_gates), DType::fp16, shape))}));

    const Guarded wide_ids(DType::i32, device(), {tokens, 7});
    copy(moved.ids, wide_ids.slice(1, 1, 3, 2));
    EXPECT_TRUE(gives({wide_ids.slice(1, 1, 3, 2), on_device(batch.gates.transpose(0, 1)).transpose(0, 1)}));

    const Buffer packed = to_host(batch.ids);
    const Buffer mapped = to_host(batch.ids);
    for (std::int64_t i = 0; i < packed.count(); ++i) {
      const std::int32_t id = elements<std::int32_t>(batch.ids)[i];
      elements<std::int32_t>(packed)[i] = id * 65536 + elements<std::uint16_t>(bf16_gates)[i];
      elements<std::int32_t>(mapped)[i] = id < 0 ? 1 : std::array{6, 0, 4, 2, 3}[id];
    }
    EXPECT_TRUE(gives({.ids = on_device(packed), .packed = true}));
    const Buffer map = on_device(from_floats({1, -1, 3, 4, 2, 99, 0}, DType::i32, {7}));
    EXPECT_TRUE(gives({.ids = on_device(mapped), .gates = moved.gates, .expert_map = map}));

    batch.gates = filled(1, DType::fp32, shape);
    EXPECT_TRUE(same_bits(run(experts, moved.x, {moved.ids}, DType::bf16), run(experts, batch)));
  }
}

TEST_P(Forward, RowsMayBeStridedAndOutMayBeXA2) {
  for (const Mode& mode : {kBf16, kFp8Block}) {
    const Layer layer({.mode = mode});
    const Experts experts = layer.on(device());
    for (const int tokens : kBatchSizes) {
      const Batch batch = Batch::random(layer.config, tokens, 2).on(device());
      const Buffer expected = run(experts, batch);
      const DirtyWorkspace dirty(device(), experts.workspace_bytes(tokens, 2));
      const Guarded wide(DType::bf16, device(), {tokens, 328});
      const Tensor x = wide.slice(1, 0, 160);
      const Tensor out = wide.slice(1, 168, 160);
      copy(batch.x, x);

      experts.forward(x, batch.routing(), out, dirty.workspace);
      EXPECT_TRUE(same_bits(out, expected));
      EXPECT_TRUE(same_bits(x, batch.x));
      experts.forward(x, batch.routing(), x, dirty.workspace);
      EXPECT_TRUE(same_bits(x, expected));
      EXPECT_THAT(to_bytes(wide.slice(1, 160, 8)), ::testing::Each(0xFF));
    }
  }
}

TEST_P(Forward, LongBatchesRunInChunksWithTheSameBitsW2) {
  constexpr int kTokens = limits::kChunkTokens + 37;
  const Layer layer({.mode = kFp8Block, .hidden = 32, .intermediate = 32});
  const Experts experts = layer.on(device());
  EXPECT_EQ(experts.workspace_bytes(100 * kTokens, 2), experts.workspace_bytes(limits::kChunkTokens, 2));
  const Batch batch = Batch::random(layer.config, kTokens, 2);
  const Buffer out = run(experts, batch);
  EXPECT_TRUE(same_bits(run_unreduced(experts, batch), out));
  for (const int first : {0, 8000, kTokens - 100}) {
    EXPECT_TRUE(same_bits(run(experts, batch.rows(first, 100)), out.slice(0, first, 100))) << first;
  }
}

TEST_P(Forward, UnreducedRowsAreGroupedByExpert) {
  const Layer layer({.experts = 5, .options = {.total_experts = 6}});
  const Experts experts = layer.on(device());
  for (const int tokens : kBatchSizes) {
    const Batch batch = Batch::random(layer.config, tokens, 2).on(device());
    const std::int64_t row_count = experts.spec().unreduced_rows(tokens, 2);
    EXPECT_EQ(row_count, (2 * tokens + 7 * 5 + 7) / 8 * 8);
    const Guarded rows(DType::bf16, device(), {row_count, layer.config.hidden});
    const Guarded gates(DType::fp32, device(), {tokens, 2});
    const Guarded index(DType::i32, device(), {tokens, 2});
    experts.unreduced(batch.x, batch.routing(), {rows, gates, index},
                      Workspace(device(), experts.workspace_bytes(tokens, 2)));
    EXPECT_TRUE(same_bits(gates, batch.gates));

    const std::vector<std::int64_t> ids = to_integers(batch.ids);
    const std::vector<std::int64_t> places = to_integers(index);
    std::vector<std::vector<std::int64_t>> rows_of_expert(6);
    for (std::size_t pair = 0; pair < ids.size(); ++pair) rows_of_expert[ids[pair]].push_back(places[pair]);
    EXPECT_THAT(rows_of_expert.back(), ::testing::Each(-1));
    rows_of_expert.pop_back();
    std::int64_t next = 0;
    for (const std::vector<std::int64_t>& found : rows_of_expert) {
      std::vector<std::int64_t> wanted(found.size());
      std::iota(wanted.begin(), wanted.end(), next);
      EXPECT_TRUE(std::ranges::is_permutation(found, wanted)) << "rows from " << next;
      next += (std::ssize(found) + 7) / 8 * 8;
    }
  }
}

TEST_P(Forward, LayersShareOneWorkspaceW2) {
  const Layer first({.mode = kFp8Block, .experts = 16});
  const Layer second({.mode = kMxfp4, .experts = 3, .intermediate = 224});
  const std::array layers{first.on(device()), second.on(device())};
  const DirtyWorkspace dirty(device(), std::max(layers[0].workspace_bytes(900, 4), layers[1].workspace_bytes(900, 4)));
  for (const int tokens : {900, 1, 33, 899, 2, 64, 250}) {
    const Batch batch = Batch::random(second.config, tokens, 4).on(device());
    const Buffer expected = run(layers[1], {run(layers[0], batch), batch.ids, batch.gates});
    for (const Experts& experts : layers) experts.forward(batch.x, batch.routing(), batch.x, dirty.workspace);
    EXPECT_TRUE(same_bits(batch.x, expected)) << tokens << " tokens";
  }
}

TEST(WorkspaceBytes, NeverShrinksAsTokensGrowW2) {
  for (const Mode& mode : all_modes()) {
    const Layer layer({.mode = mode, .experts = 1});
    ExpertsSpec spec = ExpertsSpec::of(layer.weights, layer.config.options);
    spec.experts = 256;
    spec.hidden = 7168;
    spec.intermediate = 256;
    for (const Device::Kind device : {Device::Kind::cpu, Device::Kind::cuda}) {
      std::size_t previous = 0;
      for (int tokens = 0; tokens < 20000; tokens += 1 + tokens / 64) {
        const std::size_t bytes = spec.workspace_bytes(device, tokens, 8);
        ASSERT_GE(bytes, previous) << mode.name() << " at " << tokens << " tokens";
        previous = bytes;
      }
    }
  }
}

}  // namespace
}  // namespace moesaic::test
