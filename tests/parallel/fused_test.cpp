// The layer through peer memory, with ranks as streams of one GPU.

#if MOESAIC_CUDA

#include <atomic>
#include <cmath>
#include <deque>
#include <numeric>

#include "base/check.hpp"
#include "bench/gpu.hpp"
#include "core/schedules.hpp"
#include "moesaic/limits.hpp"
#include "parallel/model.hpp"
#include "parallel/stream_ranks.hpp"

namespace moesaic::test {
namespace {

using Counts = std::vector<std::int64_t>;
using std::chrono::milliseconds;

/// A model on all ranks, with a batch for each.
struct Step {
  Step(const SplitModel& whole, std::vector<ParallelBlock> shares, Counts tokens, bool tells_counts, int seed = 0)
      : model(whole), blocks(std::move(shares)), counts(std::move(tokens)), tells(tells_counts) {
    for (const std::int64_t count : counts) {
      x.push_back(model.tokens(count, seed + static_cast<int>(x.size())));
      out.emplace_back(DType::bf16, model.device(), Shape{count, kModelHidden});
    }
  }

  void enqueue(int rank, const Launch& launch) const {
    blocks[rank].forward({.x = x[rank]}, out[rank], {.all_rank_tokens = tells ? counts : Counts{}}, launch);
  }

  [[nodiscard]] ::testing::AssertionResult has_one_gpus_bits() const {
    for (std::size_t rank = 0; rank < x.size(); ++rank) {
      auto same =
          out[rank].guards_intact() ? same_bits(out[rank], model.alone({.x = x[rank]})) : out[rank].guards_intact();
      if (!same) return same << " on rank " << rank << " of " << fmt::format("{}", fmt::join(counts, ", "));
      fill_bytes(out[rank], 0xFF, nullptr);
    }
    return ::testing::AssertionSuccess();
  }

  const SplitModel& model;
  std::vector<ParallelBlock> blocks;
  Counts counts;
  bool tells;
  std::vector<Buffer> x;
  std::vector<Guarded> out;
};

std::vector<ParallelBlock> adopt(const StreamRanks& ranks, const SplitModel& model) {
  return ranks.together([&](const Parallel& parallel) { return model.on(parallel); });
}

::testing::AssertionResult runs_exactly(StreamRanks& ranks, const Step& step) {
  ranks.run([&](int rank) { step.enqueue(rank, ranks.launch(rank)); });
  return ranks.are_well() ? step.has_one_gpus_bits() : ranks.are_well();
}

using Fused = DeviceTest;
ON_GPU(Fused);

TEST_P(Fused, GivesOneGpusBitsInEveryModeP1P2) {
  int turn = 0;
  for (const Mode& mode : all_modes()) {
    const SplitModel model(mode, device(), {.like_shared = ++turn % 2 == 0, .gates_on_input = turn % 3 == 0});
    StreamRanks ranks(4, {.max_tokens = 200}, device());
    const std::vector<ParallelBlock> blocks = adopt(ranks, model);
    for (const Counts& counts : {Counts{1, 0, 2, 1}, Counts{0, 0, 0, 0}, Counts{200, 1, 0, 77}}) {
      for (const bool tells : {true, false}) {
        ASSERT_TRUE(runs_exactly(ranks, Step(model, blocks, counts, tells)))
            << mode.name() << ", counts given: " << tells;
      }
    }
    ASSERT_TRUE(runs_exactly(ranks, Step(model, blocks, {3, 450, 0, 200}, true))) << mode.name() << " in chunks";
  }
}

TEST_P(Fused, GivesOneGpusBitsUnderEveryScheduleT1T4) {
  for (const Mode& mode : {kBf16, kFp8Block, kMxfp4, Mode{Format::mxfp4, Math::fp8, 32, DType::e8m0}}) {
    const SplitModel model(mode, device(), {.favourites = {4}, .like_shared = true});
    StreamRanks ranks(2, {.max_tokens = 300}, device());
    const Step step(model, adopt(ranks, model), {300, 131}, true);
    const std::vector<Schedule> schedules = schedules_for(step.blocks[0].block.experts, kModelTopK);
    for (std::size_t i = 0; i < schedules.size(); ++i) {
      ranks.run([&](int rank) {
        Launch launch = ranks.launch(rank);
        launch.schedule = schedules[(i + rank) % schedules.size()];  // ranks need not agree on one
        step.enqueue(rank, launch);
      });
      ASSERT_TRUE(step.has_one_gpus_bits()) << mode.name() << ", schedule " << i;
    }
  }
}

TEST_P(Fused, RunsOnOneRankAndOnManyP3) {
  const SplitModel model(kFp8Block, device(), {.favourites = {0, 1, 2}, .like_shared = true});
  for (const int count : {1, 3, 8}) {
    std::vector<int> placement(16);
    for (int slot = 0; slot < std::ssize(placement); ++slot) placement[slot] = slot * 7 % kModelExperts;
    const int capacity = count == 1 ? 9000 : 20000 / count;  // so that the experts need several passes
    StreamRanks ranks(count, {.max_tokens = capacity, .placement = count < 8 ? std::vector<int>{} : placement},
                      device());
    const std::vector<ParallelBlock> blocks = adopt(ranks, model);
    for (const int tokens : {1, 40, capacity}) {
      ASSERT_TRUE(runs_exactly(ranks, Step(model, blocks, Counts(count, tokens), tokens != 40)));
    }
  }
}

TEST_P(Fused, RunsOnTheMostRanks) {
  constexpr int kRanks = limits::kMaxRanks;
  const SplitModel model(kFp8Block, device(), {.like_shared = true, .shared_gate = false});
  std::vector<int> placement(kRanks);
  for (int slot = 0; slot < kRanks; ++slot) placement[slot] = slot * 7 % kModelExperts;
  StreamRanks ranks(kRanks, {.max_tokens = 40, .placement = placement}, device());
  const std::vector<ParallelBlock> blocks = adopt(ranks, model);
  for (const int tokens : {2, 40}) {
    const Step step(model, blocks, Counts(kRanks, tokens), true);
    const Buffer logits = on_device(Random(1).normal(DType::fp32, {tokens, kModelExperts}));
    ranks.run_in_lock_step([&](int rank) {
      const Launch launch{.stream = ranks.launch(rank).stream, .schedule = Schedule{128, 16, 1, 32, 1}, .max_sms = 1};
      blocks[rank].forward({.x = step.x[rank], .logits = logits}, step.out[rank], {step.counts}, launch);
    });
    ASSERT_TRUE(ranks.are_well());
    for (int rank = 0; rank < kRanks; ++rank) {
      ASSERT_TRUE(same_bits(step.out[rank], model.alone({.x = step.x[rank], .logits = logits}))) << "rank " << rank;
    }
  }
}

TEST_P(Fused, SplitsWidthsToo) {
  const SplitModel model(kMxfp4, device());
  for (const int tp : {2, 4}) {
    StreamRanks ranks(4, {.max_tokens = 64, .tp = tp}, device());
    const Step step(model, adopt(ranks, model), {2, 64, 0, 9}, tp == 2);
    ranks.run([&](int rank) { step.enqueue(rank, ranks.launch(rank)); });
    for (int rank = 0; rank < 4; ++rank) EXPECT_TRUE(model.gives({.x = step.x[rank]}, step.out[rank])) << "tp " << tp;
  }
}

/// MOESAIC_SOAK_CALLS sets its length.
TEST_P(Fused, GraphsOfUnlikeLayersReplayUnderDelaysAndNewPlacementsP4) {
  const SplitModel narrow(kFp8Block, device(), {.like_shared = true});
  const SplitModel wide(kNvfp4, device(), {.favourites = {7}});
  std::vector placement{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 0, 1, 2, 3, 4, 5};
  StreamRanks ranks(8, {.max_tokens = 100, .placement = placement}, device());
  const std::array blocks{adopt(ranks, narrow), adopt(ranks, wide)};
  Random random(3);
  std::deque<Step> steps;
  for (int i = 0; i < 12; ++i) {
    Counts counts(8);
    for (std::int64_t& count : counts) count = random.integer(0, 2) == 0 ? 0 : random.integer(1, i % 3 == 0 ? 100 : 5);
    steps.emplace_back(i % 2 == 0 ? narrow : wide, blocks[i % 2], counts, i % 4 < 2, 10 * i);
  }
  std::vector<std::function<void()>> graphs;
  for (int rank = 0; rank < 8; ++rank) {
    const auto enqueue = [&] {
      for (const Step& step : steps) step.enqueue(rank, ranks.launch(rank));
    };
    graphs.push_back(bench::gpu::capture(enqueue, ranks.launch(rank).stream));
  }

  for (int round = 0; round < count_from_environment("MOESAIC_SOAK_CALLS", 5000) / 1000; ++round) {
    ranks.run([&](int rank) { graphs[rank](); }, 2);
    ASSERT_TRUE(ranks.are_well());
    for (const Step& step : steps) ASSERT_TRUE(step.has_one_gpus_bits()) << "round " << round;
    if (round % 100 != 1) continue;
    in_threads(8, [&](int rank) {
      const std::vector<double> loads = blocks[1][rank].take_loads();
      EXPECT_EQ(3 * loads[7], std::reduce(loads.begin(), loads.end())) << "every token chooses that expert";
      blocks[1][rank].place(plan_placement(loads, 16, 8));
    });
  }
}

/// A rank with an SM limit lets its experts start only when all rows are there. One without a limit does not.
TEST_P(Fused, ExpertsStartBeforeTheOtherRanksHaveSentP4) {
  const SplitModel model(kFp8Block, device(), {.like_shared = true, .shared_gate = false});
  StreamRanks ranks(4, {.max_tokens = 40}, device());
  const std::vector<ParallelBlock> blocks = adopt(ranks, model);
  Random random(8);
  for (int round = 0; round < 100; ++round) {
    const std::int64_t most = round % 2 == 0 ? 2 : 40;
    const Step step(model, blocks, {1, most, 0, most - 1}, true, round);
    // The router's GEMM would find no room beside those experts, so the logits are given.
    const Buffer logits = on_device(random.normal(DType::fp32, {most, kModelExperts}));
    const auto input = [&](int rank) {
      return BlockInput{.x = step.x[rank], .logits = logits.slice(0, 0, step.counts[rank])};
    };
    ranks.run([&](int rank) {
      Launch launch = ranks.launch(rank);
      if (rank == round / 2 % 4) launch = {.stream = launch.stream, .schedule = Schedule{128, 16, 1, 32, 1}};
      blocks[rank].forward(input(rank), step.out[rank], {.all_rank_tokens = step.counts}, launch);
    });
    ASSERT_TRUE(ranks.are_well()) << "round " << round;
    for (int rank = 0; rank < 4; ++rank) ASSERT_TRUE(same_bits(step.out[rank], model.alone(input(rank))));
  }
}

TEST_P(Fused, ExpertsWaitForRowsThatComeLongAfterTheirChoicesP4) {
  constexpr int kTokens = 128;
  const Layer layer({.hidden = 8192, .options = {.total_experts = 4}});
  const Block block{.router = {.top_k = 2}, .experts = layer.on(device())};
  const StreamRanks ranks(1, {.max_tokens = kTokens}, device());
  const ParallelBlock fused = ranks.parallels[0].adopt(block);
  const Buffer logits = on_device(Random(1).normal(DType::fp32, {kTokens, layer.config.experts}));
  const Guarded out(DType::bf16, device(), {kTokens, layer.config.hidden});
  const Guarded expected(DType::bf16, device(), {kTokens, layer.config.hidden});
  // Rows in host memory take the sender tens of microseconds.
  const std::shared_ptr<void> far = allocate_pinned(out.bytes());
  const Tensor x = Tensor::of(far.get(), DType::bf16, device(), out.sizes());
  for (int round = 0; round < 5; ++round) {
    const Buffer rows = Batch::random(layer.config, kTokens, 2, round).x;
    block.forward({.x = on_device(rows), .logits = logits}, expected,
                  Workspace(device(), block.workspace_bytes(kTokens)));
    copy(rows, Tensor::of(far.get(), DType::bf16, Device::cpu(), out.sizes()));
    fused.forward({.x = x, .logits = logits}, out, {}, {.schedule = Schedule{128, 16, 1, 32, 1}});
    ASSERT_TRUE(same_bits(out, expected)) << "round " << round;
  }
}

TEST_P(Fused, TakesMemoryThatTheCallerMapped) {
  const SplitModel model(kBf16, device());
  StreamRanks ranks(2, {.max_tokens = 8}, device());
  const std::size_t bytes = ranks.parallels[0].peer_bytes(model.share(ranks.parallels[0].share(kModelExperts)));
  const std::array memories{Guarded(DType::u8, device(), {static_cast<std::int64_t>(bytes)}),
                            Guarded(DType::u8, device(), {static_cast<std::int64_t>(bytes)})};
  const std::array addresses{memories[0].data, memories[1].data};
  in_threads(2, [&](int rank) {
    ranks.parallels[rank].use_mapped(addresses, bytes - 1);
    EXPECT_REFUSED(model.on(ranks.parallels[rank]), "mapped memory has");
    ranks.parallels[rank].use_mapped(addresses, bytes);
  });
  EXPECT_TRUE(runs_exactly(ranks, Step(model, adopt(ranks, model), {8, 8}, false)));
  for (const Guarded& memory : memories) EXPECT_TRUE(memory.guards_intact());
  EXPECT_THAT(to_bytes(memories[1].slice(0, 0, 16)), ::testing::Contains(0)) << "the memory was used";
}

void expect_failure(const Parallel& parallel, const Tensor& out, int rank, const char* text) {
  const Failure failure = parallel.failure().value_or(Failure{});
  EXPECT_EQ(failure.rank, rank);
  EXPECT_THAT(failure.message, ::testing::HasSubstr(text));
  EXPECT_THAT(to_floats(out), ::testing::Each(::testing::IsNan()));
}

TEST_P(Fused, SurvivorsNameASilentRankAndRegroupP5) {
  const SplitModel model(kFp8Block, device());
  for (const int tokens : {2, 300}) {
    StreamRanks ranks(3, {.max_tokens = 300, .timeout = milliseconds(200)}, device());
    const Step step(model, adopt(ranks, model), Counts(3, tokens), true);
    ASSERT_TRUE(runs_exactly(ranks, step));
    const auto without_rank_1 = [&](int rank) {
      if (rank != 1) step.enqueue(rank, ranks.launch(rank));
    };
    ranks.run(without_rank_1, 3);
    for (const int rank : {0, 2}) expect_failure(ranks.parallels[rank], step.out[rank], 1, "within 0.2 s");
    EXPECT_THAT([&] { step.enqueue(0, {}); }, ::testing::ThrowsMessage<Error>(::testing::HasSubstr("rank 1 is gone")));
    step.enqueue(1, ranks.launch(1));
    synchronize(device(), ranks.launch(1).stream);
    expect_failure(ranks.parallels[1], step.out[1], 1, "rank 1");

    StreamRanks survivors(2, {.max_tokens = 300}, device());
    EXPECT_TRUE(runs_exactly(survivors, Step(model, adopt(survivors, model), {tokens, 1}, false)));
  }
}

TEST_P(Fused, ARankAtTheDeadlineLeavesExactRowsOrNaNsP5) {
  const SplitModel model(kBf16, device());
  int failures = 0;
  constexpr int kTries = 30;
  for (int i = 0; i < kTries; ++i) {
    StreamRanks ranks(3, {.max_tokens = 300, .timeout = milliseconds(150)}, device());
    const Step step(model, adopt(ranks, model), Counts(3, std::array{2, 30, 300}[i % 3]), true);
    synchronize(device());
    const auto release = std::static_pointer_cast<int>(allocate_status_word(device()).owner);
    for (int rank = 0; rank < 3; ++rank) {
      const Launch launch = ranks.launch(rank);
      occupy_sms(1, std::chrono::seconds(1), launch.stream, release.get());
      if (rank == 2) pause(std::chrono::microseconds(149850 + 10 * i), launch.stream);
      step.enqueue(rank, launch);
    }
    std::atomic_ref<int>{*release}.store(1);
    ranks.run([](int) {});
    failures += ranks.are_well() ? 0 : 1;
    for (int rank = 0; rank < 3; ++rank) {
      const std::vector<float> expected = to_floats(model.alone({.x = step.x[rank]}));
      const bool failed = ranks.parallels[rank].failure().has_value();
      ASSERT_TRUE(
          std::ranges::equal(to_floats(step.out[rank]), expected,
                             [&](float got, float wanted) { return got == wanted || (failed && std::isnan(got)); }))
          << "try " << i << ", rank " << rank;
    }
  }
  EXPECT_GT(failures, 0);
  EXPECT_LT(failures, kTries);
}

TEST_P(Fused, ExcessAndDisagreementAreErrorsP3) {
  const SplitModel model(kBf16, device());
  for (const bool by_type : {false, true}) {
    StreamRanks ranks(2, {.max_tokens = 8}, device());
    const Step step(model, adopt(ranks, model), {2, 6}, true);
    const Buffer many = model.tokens(9, 0);
    EXPECT_REFUSED(step.blocks[0].forward({.x = many}, many), "9 tokens", "max_tokens is 8");
    Tensor out = step.out[0];
    out.dtype = by_type ? DType::fp16 : DType::bf16;
    const Counts believed{2, by_type ? 6 : 3};
    ranks.run([&](int rank) {
      if (rank == 1) return step.enqueue(1, ranks.launch(1));
      step.blocks[0].forward({.x = step.x[0]}, out, {.all_rank_tokens = believed}, ranks.launch(0));
    });
    for (const int rank : {0, 1}) {
      EXPECT_THAT(ranks.parallels[rank].failure().value_or(Failure{}).message, ::testing::HasSubstr("out of step"));
    }
    EXPECT_THAT(to_floats(step.out[1]), ::testing::Each(::testing::IsNan()));
  }
}

TEST_P(Fused, AutoSaysWhyItTakesPeerMemoryOrNot) {
  const SplitModel model(kBf16, device());
  for (const auto& [count, max_tokens, reason] :
       {std::tuple{1, 8, "every rank can write"}, std::tuple{2, 8, "share a GPU"},
        std::tuple{1, 20000, "max_tokens is 20000"}}) {
    run_ranks(count, [&](const std::shared_ptr<Transport>& transport) {
      const Parallel parallel(transport, {.max_tokens = max_tokens});
      const Block share = model.share(parallel.share(kModelExperts));
      const std::size_t foreseen = parallel.buffer_bytes(share);
      EXPECT_TRUE(model.matches(parallel.adopt(share), model.tokens(3, 0)));
      EXPECT_THAT(parallel.exchange_for(kModelTopK, true).reason, ::testing::HasSubstr(reason));
      EXPECT_LE(parallel.buffer_bytes(share), foreseen);
    });
  }
}

}  // namespace
}  // namespace moesaic::test

#endif
