#include "hopper/cost.hpp"

#include <gtest/gtest.h>

#include <cmath>

namespace moesaic::hopper {
namespace {

const ExpertsSpec kSmallExperts{.experts = 128, .hidden = 2048, .intermediate = 768};
const ExpertsSpec kThinFourBit{256, 7168, 256, Format::nvfp4, Math::bf16, 16, DType::e4m3};

TEST(CostModel, ChoosesWiderBlocksAsExpertsGetMoreTokens) {
  EXPECT_EQ(default_schedule({kSmallExperts, 8, 8}).tile_rows, 128);
  const Schedule many = default_schedule({kSmallExperts, 1024, 8});
  EXPECT_EQ(many.tile_rows, 256);
  EXPECT_GT(default_schedule({kSmallExperts, 16384, 8}).tile_width, many.tile_width) << "a pair of blocks";
}

TEST(CostModel, SplitsPanelsOnlyWhereSmsWouldIdle) {
  EXPECT_EQ(default_schedule({kThinFourBit, 1, 8}).tile_rows, 64);
  EXPECT_EQ(default_schedule({kThinFourBit, 1, 8, {.sm_count = 16}}).tile_rows, 128);
  EXPECT_EQ(default_schedule({kSmallExperts, 1, 5}).tile_rows, 64) << "120 cells take one wave";
  EXPECT_EQ(default_schedule({kSmallExperts, 1, 7}).tile_rows, 128) << "168 would take two";
}

TEST(CostModel, CountsOnlyTheExpertsThatAreHere) {
  ExpertsSpec shard = kSmallExperts;
  shard.total_experts = 1024;
  EXPECT_DOUBLE_EQ(Load::of(shard, 4096, 8).pairs, 4096);
  EXPECT_NEAR(Load::of(kSmallExperts, 1, 8).experts, 8, 1e-9);
}

TEST(CostModel, GivesASupportedScheduleForAnyCall) {
  for (ExpertsSpec spec : {kSmallExperts, kThinFourBit}) {
    for (const int experts : {1, 3, 1024}) {
      spec.experts = experts;
      for (const int tokens : {0, 1, 7, 9, 129, 16384}) {
        for (const int sm_count : {1, 132}) {
          const Workload workload{spec, tokens, 6, {.sm_count = sm_count}};
          const Schedule schedule = default_schedule(workload);
          ASSERT_TRUE(is_supported(schedule, spec)) << experts << " experts, " << tokens << " tokens";
          EXPECT_TRUE(std::isfinite(CostModel(workload).microseconds(schedule)));
        }
      }
    }
  }
}

}  // namespace
}  // namespace moesaic::hopper
