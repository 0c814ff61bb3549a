#include "moesaic/router.hpp"

#include <fmt/format.h>

#include <cmath>
#include <set>
#include <vector>

#include "routing/lane_map.hpp"
#include "routing/reference.hpp"
#include "support/device_test.hpp"
#include "support/tensors.hpp"

namespace moesaic::test {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::ElementsAreArray;
using ::testing::FloatNear;

struct Routed {
  std::vector<std::int64_t> ids;
  std::vector<float> gates;
};

template <class Out, class In>
std::vector<Out> row_of(const std::vector<In>& matrix, std::int64_t row, std::int64_t width) {
  return {matrix.begin() + row * width, matrix.begin() + (row + 1) * width};
}

void expect_gates(const std::vector<float>& actual, const std::vector<double>& expected) {
  ASSERT_EQ(actual.size(), expected.size());
  for (std::size_t j = 0; j < actual.size(); ++j) EXPECT_NEAR(actual[j], expected[j], 1e-5 * std::abs(expected[j]));
}

class Routes : public DeviceTest {
 protected:
  static Buffer floats(const std::vector<float>& values, const Shape& shape, DType dtype = DType::fp32) {
    return on_device(from_floats(values, dtype, shape));
  }

  static Routed route(const Router& router, const Tensor& logits, const Tokens& tokens = {}) {
    const Guarded ids(DType::i32, device(), {logits.shape[0], router.top_k});
    const Guarded gates(DType::fp32, device(), {logits.shape[0], router.top_k});
    router.route(logits, ids, gates, tokens);
    EXPECT_TRUE(ids.guards_intact());
    EXPECT_TRUE(gates.guards_intact());
    return {to_integers(ids), to_floats(gates)};
  }

  static void expect_reference(const Router& router, const Tensor& logits) {
    const Routed routed = route(router, logits);
    const std::vector<float> values = to_floats(logits);
    const std::vector<float> bias = router.bias ? to_floats(*router.bias) : std::vector<float>{};
    int compared = 0;
    for (std::int64_t t = 0; t < logits.shape[0] && !HasFailure(); ++t) {
      const ReferenceRoute expected = reference_route(router, row_of<double>(values, t, logits.shape[1]), bias);
      if (expected.near_tie) continue;
      ++compared;
      EXPECT_THAT(row_of<int>(routed.ids, t, router.top_k), ElementsAreArray(expected.ids)) << "token " << t;
      expect_gates(row_of<float>(routed.gates, t, router.top_k), expected.gates);
    }
    EXPECT_GE(compared, logits.shape[0] * 3 / 4);
  }

  Buffer normal(DType dtype, const Shape& shape, float deviation = 1.0F) {
    return on_device(random_.normal(dtype, shape, deviation));
  }

  Random random_{11};
};
ON_BOTH_DEVICES(Routes);

TEST_P(Routes, EveryScoreWithEveryOption) {
  for (const Score score : {Score::softmax, Score::sigmoid, Score::sqrt_softplus, Score::identity}) {
    for (int options = 0; options < 8; ++options) {
      SCOPED_TRACE(fmt::format("{}, options {}", name_of(score), options));
      // Identity scores may cancel in their sum, which no tolerance on the gates would survive.
      const Buffer logits = score == Score::identity ? on_device(random_.uniform(DType::fp32, {21, 96}, 0.1F, 3.0F))
                                                     : normal(DType::fp32, {21, 96}, 2.0F);
      Router router{.top_k = 6, .score = score, .renormalize = (options & 1) != 0, .scale = 2.5F};
      if ((options & 2) != 0) router.bias = normal(DType::fp32, {96}, 0.1F);
      if ((options & 4) != 0) router.groups = Groups{.count = 4, .keep = 2};
      expect_reference(router, logits);
    }
  }
}

TEST_P(Routes, R6UnusualCountsInEveryType) {
  const std::vector<std::pair<int, int>> counts{{1, 1},   {3, 3},   {8, 2},   {32, 32},  {33, 1},   {60, 4},   {128, 8},
                                                {130, 3}, {160, 6}, {384, 8}, {512, 10}, {1023, 7}, {1024, 32}};
  for (const auto& [experts, top_k] : counts) {
    for (const DType dtype : {DType::fp32, DType::bf16, DType::fp16}) {
      SCOPED_TRACE(fmt::format("top {} of {} in {}", top_k, experts, name_of(dtype)));
      expect_reference({.top_k = top_k, .renormalize = dtype == DType::bf16}, normal(dtype, {9, experts}));
    }
  }
}

TEST_P(Routes, GroupsOfEveryShape) {
  const std::vector<std::pair<int, Groups>> cases{
      {256, {8, 4, 2}},  {160, {8, 3, 1}}, {60, {3, 2, 2}},    {64, {32, 5, 2}}, {16, {16, 6, 1}},
      {1024, {2, 1, 2}}, {90, {6, 6, 2}},  {256, {64, 40, 2}}, {96, {4, 2, 5}},  {1023, {3, 1, 2}}};
  for (const auto& [experts, groups] : cases) {
    SCOPED_TRACE(fmt::format("{} groups of {} experts", groups.count, experts));
    const Router router{.top_k = 6,
                        .score = Score::sigmoid,
                        .renormalize = true,
                        .bias = normal(DType::fp32, {experts}, 0.2F),
                        .groups = groups};
    expect_reference(router, normal(DType::fp32, {13, experts}));
  }
}

TEST_P(Routes, TheLowerIndexWinsATie) {
  for (const int experts : {40, 256, 1024}) {
    const Buffer logits = on_device(random_.integers(DType::bf16, {12, experts}, -6, 6));
    expect_reference({.top_k = 32}, logits);
    expect_reference({.top_k = 9, .score = Score::identity, .groups = Groups{.count = 8, .keep = 3}}, logits);
  }
  EXPECT_THAT(route({.top_k = 3}, floats({-0.0F, 0.0F, -1.0F, -0.0F}, {1, 4})).ids, ElementsAre(0, 1, 3));
}

TEST_P(Routes, ASaturatedScoreMakesNoFalseTie) {
  EXPECT_THAT(route({.top_k = 2, .score = Score::sigmoid}, floats({30, 50, 40}, {1, 3})).ids, ElementsAre(1, 2));
}

TEST_P(Routes, R1BrokenRowsStillChooseDistinctExperts) {
  constexpr int kExperts = 64;
  std::vector<float> values = to_floats(random_.normal(DType::fp32, {6, kExperts}));
  const Buffer clean = floats(values, {6, kExperts});
  std::fill_n(values.begin() + 1 * kExperts, kExperts, NAN);
  std::fill_n(values.begin() + 2 * kExperts, kExperts, INFINITY);
  std::fill_n(values.begin() + 3 * kExperts, kExperts, -INFINITY);
  values[4 * kExperts + 37] = -NAN;
  for (const Score score : {Score::softmax, Score::sigmoid, Score::sqrt_softplus, Score::identity}) {
    for (const int groups : {1, 8}) {
      const Router router{.top_k = 8, .score = score, .renormalize = true, .groups = Groups{groups, (groups + 1) / 2}};
      const Routed routed = route(router, floats(values, {6, kExperts}));
      for (int t = 1; t < 5; ++t) {
        const std::vector<int> ids = row_of<int>(routed.ids, t, 8);
        EXPECT_EQ(std::set(ids.begin(), ids.end()).size(), 8U);
        EXPECT_THAT(ids, Each(::testing::AllOf(::testing::Ge(0), ::testing::Lt(kExperts))));
      }
      EXPECT_TRUE(std::isnan(row_of<float>(routed.gates, 4, 8).front()));
      const Routed expected = route(router, clean);
      for (const int t : {0, 5}) EXPECT_EQ(row_of<float>(routed.gates, t, 8), row_of<float>(expected.gates, t, 8));
    }
  }
}

TEST_P(Routes, R4AnExcludedGroupLosesToNegativeKeys) {
  const Router router{.top_k = 2,
                      .score = Score::sigmoid,
                      .bias = floats({-9, -9, -5, -INFINITY, -8, -8}, {6}),
                      .groups = Groups{.count = 3, .keep = 1, .rank_by = 1}};
  EXPECT_THAT(route(router, floats({0, 0, 0, 0, 0, 0}, {1, 6})).ids, ElementsAre(2, 3));
}

TEST_P(Routes, R5ScoresThatUnderflowGiveGatesOfZero) {
  const Buffer logits = on_device(filled(-120, DType::fp32, {2, 16}));
  EXPECT_THAT(route({.top_k = 4, .score = Score::sigmoid, .renormalize = true}, logits).gates, Each(0.0F));
}

TEST_P(Routes, ScoresKeepTheirPrecisionFarFromZero) {
  const Buffer logits = floats({-40, -17, -8, -1, -1e-3F, 0, 1e-3F, 1, 8, 17, 40}, {1, 11});
  for (const Score score : {Score::softmax, Score::sigmoid, Score::sqrt_softplus}) {
    expect_reference({.top_k = 11, .score = score}, logits);
  }
}

TEST_P(Routes, A2StridesAreHonoured) {
  const Buffer wide = normal(DType::fp16, {70, 200});
  Buffer bias = normal(DType::fp32, {128}, 0.1F);
  static_cast<Tensor&>(bias) = bias.slice(0, 1, 64, 2);
  for (const Tensor& logits :
       {wide.slice(1, 0, 64), wide.slice(1, 3, 64), wide.slice(1, 0, 64, 3), wide.slice(0, 0, 64).transpose(0, 1)}) {
    expect_reference({.top_k = 4}, logits);
    expect_reference({.top_k = 4, .score = Score::identity, .bias = bias}, logits);
  }

  const Guarded ids(DType::i32, device(), {70, 9});
  const Guarded gates(DType::fp32, device(), {4, 70});
  const Router router{.top_k = 4};
  router.route(wide, ids.slice(1, 0, 4, 2), gates.transpose(0, 1));
  const Routed expected = route(router, wide);
  EXPECT_EQ(to_integers(ids.slice(1, 0, 4, 2)), expected.ids);
  EXPECT_THAT(to_integers(ids.slice(1, 1, 4, 2)), Each(-1));
  EXPECT_EQ(to_floats(gates.transpose(0, 1)), expected.gates);
}

TEST_P(Routes, PaddingRowsChooseNoExpert) {
  const Buffer logits = normal(DType::fp32, {7, 64});
  for (const Router& router : {Router{.top_k = 2}, Router{.top_k = 2, .groups = Groups{4, 2, 3}}}) {
    for (const int count : {-1, 0, 3, 7, 100}) {
      Routed expected = route(router, logits);
      const int real = std::clamp(count, 0, 7) * 2;
      std::fill(expected.ids.begin() + real, expected.ids.end(), -1);
      std::fill(expected.gates.begin() + real, expected.gates.end(), 0.0F);
      const Buffer real_rows = floats({static_cast<float>(count)}, {1}, DType::i32);
      const Routed routed = route(router, logits, {.count = real_rows});
      EXPECT_EQ(routed.ids, expected.ids);
      EXPECT_EQ(routed.gates, expected.gates);
    }
  }
}

TEST_P(Routes, HashLayersLookTheirExpertsUp) {
  const std::vector<std::vector<int>> expected{{4, 4}, {7, 0}, {-1, -1}, {-1, 2}, {-1, -1}, {-1, -1}, {1, -1}};
  const Buffer logits = normal(DType::fp32, {7, 8});
  for (const auto& [dtype, score] : {std::pair{DType::i32, Score::sqrt_softplus}, {DType::i64, Score::softmax}}) {
    const Buffer table = floats({7, 0, 4, 4, 8, 2, 1, -3}, {4, 2}, dtype);
    const Buffer token_ids = floats({1, 0, -1, 2, 4, dtype == DType::i64 ? 0x1p32F : 0x1p30F, 3}, {7}, dtype);
    const Router router{.top_k = 2, .score = score, .renormalize = true, .scale = 1.5F, .table = table};
    const Routed routed = route(router, logits, {.ids = token_ids});
    for (int t = 0; t < 7; ++t) {
      EXPECT_EQ(row_of<int>(routed.ids, t, 2), expected[t]);
      const std::vector<double> scores = reference_scores(score, row_of<double>(to_floats(logits), t, 8));
      expect_gates(row_of<float>(routed.gates, t, 2), reference_gates(router, scores, expected[t]));
    }
    EXPECT_REFUSED(route(router, logits), "token_ids");
    EXPECT_REFUSED(route(router, logits, {.ids = token_ids.slice(0, 0, 6)}), "token_ids", "[6]", "[7]");
    EXPECT_REFUSED(route({.top_k = 3, .table = table}, logits, {.ids = token_ids}), "table", "[4, 2]");
    EXPECT_REFUSED(route({.top_k = 2, .bias = normal(DType::fp32, {8}), .table = table}, logits), "no bias");
  }
}

TEST_P(Routes, NoTokensIsValid) { EXPECT_TRUE(route({.top_k = 2}, floats({}, {0, 8})).ids.empty()); }

TEST_P(Routes, A1BadArgumentsAreRefusedBeforeAnythingIsWritten) {
  const Buffer logits = normal(DType::fp32, {3, 12});
  const Guarded ids(DType::i32, device(), {3, 2});
  const Guarded gates(DType::fp32, device(), {3, 2});
  const auto run = [&](const Router& router, const Tokens& tokens = {}) { router.route(logits, ids, gates, tokens); };
  EXPECT_REFUSED(run({.top_k = 0}), "top_k is 0");
  EXPECT_REFUSED(run({.top_k = 13}), "top_k is 13", "12");
  EXPECT_REFUSED(run({.top_k = 3}), "ids", "[3, 2]", "[3, 3]");
  EXPECT_REFUSED(run({.top_k = 2, .scale = NAN}), "scale");
  EXPECT_REFUSED(run({.top_k = 2, .bias = normal(DType::bf16, {12})}), "bias", "bfloat16");
  EXPECT_REFUSED(run({.top_k = 2, .bias = normal(DType::fp32, {11})}), "bias", "[11]", "[12]");
  EXPECT_REFUSED(run({.top_k = 2, .groups = Groups{5, 1, 1}}), "groups.count is 5", "12");
  EXPECT_REFUSED(run({.top_k = 2, .groups = Groups{4, 5, 1}}), "groups.keep is 5", "4");
  EXPECT_REFUSED(run({.top_k = 2, .groups = Groups{4, 2, 4}}), "groups.rank_by is 4", "3");
  EXPECT_REFUSED(run({.top_k = 2, .groups = Groups{12, 1, 1}}), "top_k is 2", "only 1");
  EXPECT_REFUSED(run({.top_k = 2}, {.count = logits}), "token_count");
  EXPECT_REFUSED(run({.top_k = 2}, {.count = ids.select(0, 0)}), "token_count", "[2]");

  const Router router{.top_k = 2};
  Tensor elsewhere = gates;
  elsewhere.device = Device::cuda(5);
  EXPECT_REFUSED(router.route(logits, ids, elsewhere), "gates", "cuda:5");
  EXPECT_REFUSED(router.route(logits, gates, gates), "ids has type float32");
  EXPECT_REFUSED(router.route(ids, ids, gates), "logits has type int32");
  EXPECT_REFUSED(router.route(logits.select(0, 0), ids, gates), "logits", "[12]");
  EXPECT_REFUSED(router.check(1025, device()), "1025", "1024");
  EXPECT_REFUSED(Router{.top_k = 33}.check(64, device()), "33", "32");
  EXPECT_THAT(to_integers(ids), Each(-1));
}

TEST_P(Routes, MethodsByName) {
  const Buffer logits = floats({0, 2, 1, -1}, {1, 4});
  const Buffer bias = floats({0, 0, 0, 5}, {4});
  const auto gates_of = [&](const char* name, const Router& parameters) {
    return route(RoutingMethod::named(name).router(parameters), logits).gates;
  };
  const auto pair = [](float first, float second) {
    return ElementsAre(FloatNear(first, 1e-5F), FloatNear(second, 1e-5F));
  };
  EXPECT_THAT(gates_of("Default", {.top_k = 2}), pair(0.643914F, 0.236883F));
  EXPECT_THAT(gates_of("TopK", {.top_k = 2}), pair(2, 1));
  EXPECT_THAT(gates_of("SigmoidRenorm", {.top_k = 2}), pair(0.546449F, 0.453551F));
  EXPECT_THAT(gates_of("MiniMax2", {.top_k = 2, .bias = bias}), pair(0.233915F, 0.766085F));
  EXPECT_THAT(gates_of("DeepSeekV2", {.top_k = 2, .groups = Groups{2, 1}}), pair(0.643914F, 0.087144F));
  EXPECT_THAT(gates_of("DeepSeekV3", {.top_k = 2, .bias = bias, .groups = Groups{2, 1}, .scale = 2}),
              pair(0.537883F, 1.462117F));
  EXPECT_THAT(gates_of("DeepSeekV4", {.top_k = 2, .bias = bias}), pair(0.277340F, 0.722660F));
  for (const char* name : {"Renormalize", "RenormalizeNaive"}) {
    EXPECT_THAT(gates_of(name, {.top_k = 2}), pair(0.731059F, 0.268941F));
  }
  for (const char* name : {"Sigmoid", "TopKSigmoid", "Llama4"}) {
    EXPECT_THAT(gates_of(name, {.top_k = 2}), pair(0.880797F, 0.731059F));
  }
  for (const RoutingMethod& method : RoutingMethod::all()) EXPECT_EQ(method.gates_on_input, method.name == "Llama4");

  EXPECT_REFUSED(RoutingMethod::named("Unspecified"), "Unspecified", "DeepSeekV3");
  EXPECT_REFUSED(gates_of("DeepSeekV3", {.top_k = 2}), "needs a bias");
  EXPECT_REFUSED(gates_of("DeepSeekV4Hash", {.top_k = 2}), "needs a table");
  EXPECT_REFUSED(gates_of("Default", {.top_k = 2, .bias = bias}), "takes no bias");
  EXPECT_REFUSED(gates_of("Default", {.top_k = 2, .groups = Groups{2, 1}}), "takes no groups");
}

TEST(LaneMaps, HoldEveryExpertOnceAndInOrder) {
  for (int experts = 1; experts <= limits::kMaxExperts; ++experts) {
    for (int groups = 1; groups <= routing::kLanes; ++groups) {
      if (experts % groups != 0) continue;
      const Tensor logits = Tensor::of(nullptr, DType::fp32, Device::cpu(), {0, experts});
      const auto map = routing::LaneMap::of(routing::Selection::of({.groups = Groups{groups}}, logits, {}));
      ASSERT_TRUE(map || !std::has_single_bit(static_cast<unsigned>(groups)));
      if (!map) continue;
      int next = 0;
      for (int lane = 0; lane < routing::kLanes; ++lane) {
        const routing::Run run = map->run_of(lane);
        if (run.count == 0) continue;
        ASSERT_EQ(run.first, next);
        next += run.count;
        ASSERT_EQ(run.first / map->group_size, lane >> map->group_shift);
        ASSERT_EQ((next - 1) / map->group_size, lane >> map->group_shift);
        ASSERT_TRUE(!map->vectors || (run.first % 4 == 0 && run.count % 4 == 0));
      }
      ASSERT_EQ(next, experts);
    }
  }
}

}  // namespace
}  // namespace moesaic::test
