#pragma once

#include <cstddef>
#include <vector>

#include "moesaic/experts.hpp"

/// Sizes and schedules of the Hopper backend. Plain arithmetic, so it is built and tested without CUDA too.
namespace moesaic::hopper {

/// Includes the SlotHeader. A multiple of 128.
std::size_t slot_bytes(const ExpertsSpec& spec);

/// Enough for any schedule and any chunk of up to `tokens`, with or without a fused shared expert.
std::size_t scratch_bytes(const ExpertsSpec& spec, int tokens, int top_k);

struct Workload {
  ExpertsSpec spec;
  int tokens = 0;
  int top_k = 0;
  int sm_count = 0;
};

Schedule default_schedule(const Workload& workload);
/// The schedules worth timing, the default first.
std::vector<Schedule> candidate_schedules(const Workload& workload);
[[nodiscard]] bool is_supported(const Schedule& schedule, const ExpertsSpec& spec);

}  // namespace moesaic::hopper
