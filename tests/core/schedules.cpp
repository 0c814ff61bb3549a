#include "core/schedules.hpp"

#include <algorithm>

#include "hopper/planning.hpp"

namespace moesaic::test {

std::vector<Schedule> schedules_for(const Experts& experts, int top_k) {
  std::vector<Schedule> all;
  if (!experts.device().is_cuda()) return all;
  const hopper::Gpu gpu = hopper::Gpu::of(experts.device());
  const auto add = [&](const Schedule& schedule) {
    if (hopper::is_supported(schedule, experts.spec()) && std::ranges::count(all, schedule) == 0)
      all.push_back(schedule);
  };
  for (const int tokens : {1, 16, 100, 4096}) {
    std::ranges::for_each(hopper::candidate_schedules({experts.spec(), tokens, top_k, gpu}), add);
  }
  // Shapes that the cost model may not offer for so small a layer, pairs of blocks among them.
  for (const int rows : {64, 128, 256}) {
    for (const int width : {8, 16, 96, 256, 320, 384}) {
      for (const int blocks : {1, 2}) add({rows, width, blocks, 32, 3});
    }
  }
  return all;
}

}  // namespace moesaic::test
