#include "moesaic/placement.hpp"

#include <algorithm>
#include <numeric>
#include <random>

#include "support/device_test.hpp"

namespace moesaic::test {
namespace {

double busiest_over_mean(const std::vector<int>& placement, const std::vector<double>& loads, int ranks) {
  std::vector<double> by_rank(ranks);
  for (std::size_t slot = 0; slot < placement.size(); ++slot) {
    const auto copies = static_cast<double>(std::ranges::count(placement, placement[slot]));
    by_rank[slot * ranks / placement.size()] += loads[placement[slot]] / copies;
  }
  return std::ranges::max(by_rank) * ranks / std::reduce(loads.begin(), loads.end());
}

TEST(Placement, SplitsUnevenCountsWithinOneP2) {
  EXPECT_EQ(even_placement(6, 4), (std::vector{0, 1, 2, 3, 4, kEmptySlot, 5, kEmptySlot}));
  EXPECT_REFUSED(even_placement(3, 4), "4 ranks", "3 experts");
}

TEST(Placement, LevelsATenthOfTheExpertsTakingHalfTheRows) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 20; ++trial) {
    std::vector<double> loads(256);
    for (int expert = 0; expert < 256; ++expert) {
      loads[expert] = std::uniform_real_distribution(0.5, 1.5)(random) / (expert < 26 ? 26 : 230);
    }
    const std::vector<int> placement = plan_placement(loads, 288, 8);
    check_placement(placement, 256, 8);
    EXPECT_GT(busiest_over_mean(even_placement(256, 8), loads, 8), 3);
    EXPECT_LT(busiest_over_mean(placement, loads, 8), 1.05);
  }
}

TEST(Placement, IsValidForAnyLoads) {
  for (const std::vector<double>& loads : {std::vector<double>{0, 0, 0}, {1e9, 0, 1}, {1, 1, 1}}) {
    for (const int slots : {4, 6}) EXPECT_NO_THROW(check_placement(plan_placement(loads, slots, 2), 3, 2));
  }
}

TEST(Placement, RefusesWhatCannotServe) {
  EXPECT_REFUSED(plan_placement(std::vector{1.0, -1.0}, 2, 2), "loads holds -1");
  EXPECT_REFUSED(plan_placement(std::vector{1.0, 1.0, 1.0}, 3, 2), "3 slots", "2 ranks");
  EXPECT_REFUSED(check_placement(std::vector{0, 1, 1, 0}, 3, 2), "no slot for expert 2");
  EXPECT_REFUSED(check_placement(std::vector{0, 1, 2, 3}, 3, 2), "holds 3", "0 to 2");
}

}  // namespace
}  // namespace moesaic::test
