#include <algorithm>
#include <limits>

#include "hopper/arrangement.hpp"
#include "hopper/cost.hpp"

namespace moesaic::hopper {
namespace {

using codec::kCellRows;
using codec::kPanelRows;
constexpr int kWideRows = 2 * kPanelRows;

/// Calls `visit` with each shape of thread block that the layer has, the simplest first.
template <class Visit>
void for_each_shape(const CostModel& model, int tokens, Visit visit) {
  const Geometry narrow = geometry_of(model.layout(), {kPanelRows});
  const int narrow_width = std::min(narrow.width_for(std::max(tokens, 1)), narrow.max_width);
  for (const int rows : {kPanelRows, kCellRows}) {
    for (int blocks = 1; blocks <= narrow.max_blocks; ++blocks) visit(model.sized(rows, narrow_width, blocks));
  }
  const int wide_width = geometry_of(model.layout(), {kWideRows}).max_width;
  for (const int team : {1, 2}) visit(model.sized(kWideRows, team * wide_width, 1));
}

}  // namespace

bool is_supported(const Schedule& schedule, const ExpertsSpec& spec) {
  const int rows = schedule.tile_rows;
  if (rows != kCellRows && rows != kPanelRows && rows != kWideRows) return false;
  const Geometry geometry = geometry_of(SlotLayout::of(spec), schedule);
  const int team = geometry.team_for(schedule.tile_width);
  const int width = schedule.tile_width / team;
  return width > 0 && width <= geometry.max_width && team <= geometry.consumers &&
         team * geometry.width_for(width) == schedule.tile_width && schedule.blocks_per_sm >= 1 &&
         schedule.blocks_per_sm <= geometry.max_blocks && schedule.task_kib >= 1 && schedule.slabs >= 1 &&
         schedule.slabs <= kMaxSlabs;
}

Schedule default_schedule(const Workload& workload) {
  // A model's layers ask the same one after another, and the answer takes a tenth of a call's host time.
  thread_local Workload last;
  thread_local Schedule best;
  if (workload == last) return best;
  last = workload;
  const CostModel model(workload);
  double least = std::numeric_limits<double>::infinity();
  for_each_shape(model, workload.tokens, [&](const Schedule& schedule) {
    if (const double us = model.microseconds(schedule); us < least) {
      least = us;
      best = schedule;
    }
  });
  return best;
}

std::vector<Schedule> candidate_schedules(const Workload& workload) {
  constexpr double kWorthTiming = 1.3;  // times the default's predicted time
  const CostModel model(workload);
  const Schedule first = default_schedule(workload);
  std::vector<Schedule> candidates{first};
  const auto add = [&](const Schedule& schedule) {
    if (is_supported(schedule, workload.spec) && std::ranges::count(candidates, schedule) == 0 &&
        model.microseconds(schedule) <= kWorthTiming * model.microseconds(first)) {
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
  for_each_shape(model, workload.tokens, [&](const Schedule& schedule) {
    const int blocks = workload.gpu.sm_count * schedule.blocks_per_sm;
    if (schedule.tile_rows != kCellRows || model.has_cell_tasks(blocks)) add(schedule);
  });
  vary(&Schedule::task_kib, {1, 2 * first.task_kib});
  if (first.tile_rows == kWideRows) {
    vary(&Schedule::tile_width, {first.tile_width - 32, first.tile_width - 64});
    vary(&Schedule::slabs, {1, 2, 4, 8});
  } else {
    vary(&Schedule::tile_width, {first.tile_width / 2});
  }
  return candidates;
}

}  // namespace moesaic::hopper
