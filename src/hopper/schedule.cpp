#include <algorithm>
#include <cmath>

#include "hopper/arrangement.hpp"
#include "hopper/planning.hpp"

namespace moesaic::hopper {
namespace {

constexpr int kNarrowRows = codec::kPanelRows;
constexpr int kWideRows = 2 * codec::kPanelRows;

double rows_per_expert(const Workload& workload) {
  return static_cast<double>(workload.tokens) * workload.top_k /
         std::max(workload.spec.total_experts, workload.spec.experts);
}

}  // namespace

bool is_supported(const Schedule& schedule, const ExpertsSpec& spec) {
  if (schedule.tile_rows != codec::kCellRows && schedule.tile_rows != kNarrowRows && schedule.tile_rows != kWideRows)
    return false;
  const SlotLayout layout = SlotLayout::of(spec);
  const Geometry geometry = geometry_of(layout, schedule);
  const int team = geometry.team_for(schedule.tile_width);
  const int width = schedule.tile_width / team;
  return width > 0 && width <= geometry.max_width && team <= geometry.consumers &&
         team * geometry.width_for(width) == schedule.tile_width && schedule.blocks_per_sm >= 1 &&
         schedule.blocks_per_sm <= geometry.max_blocks && schedule.task_kib >= 1 && schedule.slabs >= 1 &&
         schedule.slabs <= kMaxSlabs;
}

Schedule default_schedule(const Workload& workload) {
  const SlotLayout layout = SlotLayout::of(workload.spec);
  const double mean = rows_per_expert(workload);
  const double busy = std::min<double>(workload.tokens, 1.5 * mean + 2 * std::sqrt(mean));
  if (busy <= 16) {
    return {kNarrowRows, busy <= 8 ? 8 : 16, layout.in_registers && workload.tokens > 1 ? 2 : 1,
            workload.tokens > 1 ? 96 : 1, 1};
  }
  Schedule schedule{kWideRows, 0, 1, 128, workload.tokens > 4096 ? 4 : 1};
  schedule.tile_width = geometry_of(layout, schedule).max_width;
  if (mean > schedule.tile_width * 4) schedule.tile_width *= 2;
  return schedule;
}

std::vector<Schedule> candidate_schedules(const Workload& workload) {
  const Schedule first = default_schedule(workload);
  std::vector<Schedule> candidates{first};
  const auto add = [&](const Schedule& schedule) {
    if (is_supported(schedule, workload.spec) && std::ranges::find(candidates, schedule) == candidates.end()) {
      candidates.push_back(schedule);
    }
  };
  const auto vary = [&](int Schedule::* field, std::initializer_list<int> values) {
    for (const int value : values) {
      Schedule schedule = first;
      schedule.*field = value;
      add(schedule);
    }
  };
  const double mean = rows_per_expert(workload);
  const Schedule wide{kWideRows, geometry_of(SlotLayout::of(workload.spec), {kWideRows}).max_width, 1, 128, 1};
  if (first.tile_rows == kWideRows) {
    if (mean >= 200) vary(&Schedule::tile_width, {wide.tile_width, 2 * wide.tile_width});
    if (mean < 40) vary(&Schedule::tile_width, {64});
    if (mean > 100) vary(&Schedule::tile_width, {128});
    vary(&Schedule::task_kib, {1, 320});
    if (workload.spec.intermediate < 4096) vary(&Schedule::slabs, {1, 2, 4, 8});
  } else {
    for (const int rows : {64, 128}) {
      for (const int blocks : {1, 2}) {
        for (const int kib : {1, 40, 96}) {
          if (workload.spec.intermediate > 1024 && kib > 1) continue;
          if (workload.tokens > 8 && rows == 64) continue;
          add({rows, first.tile_width, blocks, kib, 1});
        }
      }
    }
    if (workload.tokens > 8) vary(&Schedule::tile_width, {8, 16});
    if (workload.tokens > 8) add({kWideRows, 64, 1, 96, 1});
  }
  return candidates;
}

}  // namespace moesaic::hopper
