#include "moesaic/tuning.hpp"

#include <cstdlib>
#include <thread>

#include "cli/scratch_folder.hpp"
#include "hopper/planning.hpp"
#include "support/device_test.hpp"
#include "tuning/file.hpp"
#include "tuning/lookup.hpp"

namespace moesaic::tuning {
namespace {

using ::testing::HasSubstr;

constexpr ExpertsSpec kSpec{.experts = 8, .hidden = 256, .intermediate = 128};
constexpr int kTopK = 2;

Origin here() { return {"1.2.3", "Some GPU", 132}; }

/// Two schedules that the kernels can run.
std::pair<Schedule, Schedule> two_schedules() {
  const std::vector<Schedule> candidates = hopper::candidate_schedules({kSpec, 64, kTopK, 132});
  return {candidates.at(0), candidates.at(1)};
}

Entry entry_of(std::vector<Choice> choices) { return {here(), LayerKey::of(kSpec, kTopK), std::move(choices)}; }

Entry sample_entry() {
  const auto [first, second] = two_schedules();
  return entry_of({{1, first, 10, 12.5}, {8, {}, 20, 20}, {100, second, 30, 40}});
}

TEST(Tuning, T2BucketsEndAtTheLargestChunk) {
  EXPECT_EQ(token_buckets(1), std::vector{1});
  EXPECT_EQ(token_buckets(8), (std::vector{1, 2, 4, 8}));
  EXPECT_EQ(token_buckets(11), (std::vector{1, 2, 4, 8, 11}));
  EXPECT_EQ(token_buckets(std::numeric_limits<int>::max()).back(), limits::kChunkTokens);
  EXPECT_REFUSED(token_buckets(0), "max_tokens is 0");
}

TEST(Tuning, T2CountsBetweenAndBeyondTheTunedSizes) {
  const auto [first, second] = two_schedules();
  const Table table{sample_entry()};
  EXPECT_EQ(find_schedule(table, kSpec, 1, kTopK), first);
  EXPECT_EQ(find_schedule(table, kSpec, 2, kTopK), std::nullopt);
  EXPECT_EQ(find_schedule(table, kSpec, 9, kTopK), second);
  EXPECT_EQ(find_schedule(table, kSpec, 100, kTopK), second);
  EXPECT_EQ(find_schedule(table, kSpec, 101, kTopK), std::nullopt);
  EXPECT_EQ(find_schedule({entry_of({})}, kSpec, 1, kTopK), std::nullopt);
}

TEST(Tuning, T2SchedulesThatCannotRunAreMisses) {
  const Schedule good = two_schedules().first;
  const auto found_with = [&](int Schedule::* field, int value) {
    Schedule schedule = good;
    schedule.*field = value;
    return find_schedule({entry_of({{8, schedule}})}, kSpec, 8, kTopK).has_value();
  };
  EXPECT_TRUE(found_with(&Schedule::tile_rows, good.tile_rows));
  for (const int value : {-8, 0, 1, 7, 1 << 30}) {
    EXPECT_FALSE(found_with(&Schedule::tile_rows, value)) << value;
    EXPECT_FALSE(found_with(&Schedule::tile_width, value)) << value;
  }
  EXPECT_FALSE(found_with(&Schedule::blocks_per_sm, 0));
  EXPECT_FALSE(found_with(&Schedule::slabs, -1));
}

TEST(Tuning, T2ChoosesTheFastestRightScheduleThatBeatsNoise) {
  const Schedule a{.task_kib = 1};
  const Schedule b{.task_kib = 2};
  const Schedule c{.task_kib = 3};
  using Timings = std::vector<bench::Timing>;
  EXPECT_EQ(choose(4, Timings{{a, 100}, {b, 90}, {c, 80}, {b, 90}}), (Choice{4, c, 80, 100}));
  EXPECT_EQ(choose(4, Timings{{a, 100}, {b, 90}, {c, 80, false}}), (Choice{4, b, 90, 100}));
  EXPECT_EQ(choose(4, Timings{{a, 100}, {b, 99}}), (Choice{4, {}, 100, 100}));
  EXPECT_THROW(choose(4, {}), Error);
}

TEST(Tuning, T3AnotherLayerIsAMiss) {
  const Table table{sample_entry()};
  const auto found_after = [&](auto field, auto value) {
    ExpertsSpec spec = kSpec;
    spec.*field = value;
    return find_schedule(table, spec, 1, kTopK).has_value();
  };
  EXPECT_TRUE(found_after(&ExpertsSpec::total_experts, 8));
  EXPECT_FALSE(found_after(&ExpertsSpec::total_experts, 64));
  EXPECT_FALSE(found_after(&ExpertsSpec::experts, 4));
  EXPECT_FALSE(found_after(&ExpertsSpec::hidden, 512));
  EXPECT_FALSE(found_after(&ExpertsSpec::intermediate, 256));
  EXPECT_FALSE(found_after(&ExpertsSpec::format, Format::mxfp4));
  EXPECT_FALSE(found_after(&ExpertsSpec::math, Math::fp8));
  EXPECT_FALSE(found_after(&ExpertsSpec::group, 32));
  EXPECT_FALSE(found_after(&ExpertsSpec::gated, false));
  EXPECT_FALSE(find_schedule(table, kSpec, 1, kTopK + 1));
}

class TuningFile : public ::testing::Test {
 protected:
  test::ScratchFolder folder_;
  std::filesystem::path file_ = folder_ / "tuning.json";
};

TEST_F(TuningFile, T3AnotherGpuOrVersionIsAMiss) {
  EXPECT_EQ(read_saved(file_, here()).problem, "");
  save(file_, sample_entry());
  EXPECT_EQ(read_saved(file_, here()).table, Table{sample_entry()});
  for (const Origin& other :
       {Origin{"1.2.4", "Some GPU", 132}, Origin{"1.2.3", "Other GPU", 132}, Origin{"1.2.3", "Some GPU", 114}}) {
    const Saved saved = read_saved(file_, other);
    EXPECT_TRUE(saved.table.empty());
    EXPECT_THAT(saved.problem, HasSubstr("another GPU or version"));
  }
}

TEST_F(TuningFile, T3DamageIsAMissWithOneLine) {
  save(file_, sample_entry());
  const std::string good = test::read_file(file_);
  const auto with = [&](const std::string& old_text, const std::string& new_text) {
    return std::string(good).replace(good.find(old_text), old_text.size(), new_text);
  };
  for (const std::string& text :
       {std::string(), good.substr(0, good.size() / 2), std::string("[1]"), std::string(R"({"name": "x"})"),
        std::string(100'000, '['), with(R"("moesaic_tuning": 1)", R"("moesaic_tuning": 2)"),
        with(R"("tokens": 8)", R"("tokens": 1)"), with(R"("tokens": 8)", R"("tokens": 1e99)"),
        with(R"("hidden": 256)", R"("hidden": "256")"), with(R"("bf16")", R"("fp2\n")")}) {
    test::write_file(file_, text);
    const Saved saved = read_saved(file_, here());
    EXPECT_TRUE(saved.table.empty());
    EXPECT_THAT(saved.problem, HasSubstr("tuning.json"));
    EXPECT_EQ(saved.problem.find('\n'), std::string::npos) << saved.problem;
  }
}

TEST_F(TuningFile, ATimeThatCouldNotBeSavedAgainIsRefused) {
  save(file_, sample_entry());
  const std::string good = test::read_file(file_);
  for (const char* time : {"NaN", "Infinity", "1e99"}) {
    test::write_file(file_, std::string(good).replace(good.find("12.5"), 4, time));
    EXPECT_THAT(read_saved(file_).problem, ::testing::AllOf(HasSubstr("default_us"), HasSubstr("must be finite")));
  }
}

TEST_F(TuningFile, SavingLosesNothing) {
  test::write_file(file_, "someone's notes");
  save(file_, sample_entry());
  EXPECT_EQ(test::read_file(folder_ / "tuning.json.old"), "someone's notes");

  Entry elsewhere = sample_entry();
  elsewhere.origin.gpu = "Other GPU";
  save(file_, elsewhere);
  save(file_, entry_of({{16, {}, 5, 5}}));
  EXPECT_EQ(read_saved(file_).table, (Table{entry_of({{16, {}, 5, 5}, sample_entry().choices[2]}), elsewhere}));
}

TEST_F(TuningFile, SaversAtOnceKeepEachOthersEntries) {
  const std::filesystem::path nested = folder_ / "new" / "folder" / "tuning.json";
  std::vector<std::jthread> savers;
  for (int top_k = 1; top_k <= 6; ++top_k) {
    savers.emplace_back([=] { save(nested, {here(), LayerKey::of(kSpec, top_k), {{.tokens = 1}}}); });
  }
  savers.clear();
  EXPECT_EQ(read_saved(nested).table.size(), 6U);
}

/// Points the library at a file of the test's own.
class TuningOnGpu : public test::DeviceTest {
 protected:
  TuningOnGpu() { ::setenv("MOESAIC_TUNING_FILE", (folder_ / "tuning.json").c_str(), 1); }
  ~TuningOnGpu() override {
    ::unsetenv("MOESAIC_TUNING_FILE");
    refresh(device());
  }

 private:
  test::ScratchFolder folder_;
};
ON_GPU(TuningOnGpu);

TEST_P(TuningOnGpu, SavesItsChoicesAndCallsFindThem) {
  const bench::Model model{"small", kSpec.experts, kSpec.hidden, kSpec.intermediate, {.top_k = kTopK}};
  std::vector<int> steps;
  const std::vector<Choice> choices = tune(model, device(), 3, [&](int done, int) { steps.push_back(done); });
  EXPECT_EQ(steps, (std::vector{0, 1, 2, 3}));
  for (const Choice& choice : choices) {
    EXPECT_EQ(saved_schedule(kSpec, device(), choice.tokens, kTopK), choice.schedule);
  }
  EXPECT_THAT(describe_saved(), HasSubstr("hidden 256"));

  const Schedule second = two_schedules().second;
  save(saved_file(), {Origin::of(device()), LayerKey::of(kSpec, kTopK), {{64, second}}});
  refresh(device());
  const bench::Measurement measured = bench::Layers(model, device()).measure({.tokens = 50});
  EXPECT_EQ(measured.schedule, second);
  EXPECT_TRUE(measured.default_us);
  EXPECT_LT(measured.worst_row_error, bench::error_limit(Math::bf16));
}

}  // namespace
}  // namespace moesaic::tuning
