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

/// What the choice of a schedule needs to know of a GPU. The defaults are an H100's.
struct Gpu {
  int sm_count = 132;
  std::size_t l2_bytes = std::size_t{50} << 20;
  double bytes_per_us = 3.15e6;

  static Gpu of(Device device);
  bool operator==(const Gpu&) const = default;
};

struct Workload {
  ExpertsSpec spec;
  int tokens = 0;
  int top_k = 0;
  Gpu gpu{};

  bool operator==(const Workload&) const = default;
};

Schedule default_schedule(const Workload& workload);
/// The schedules worth timing, the default first.
std::vector<Schedule> candidate_schedules(const Workload& workload);
[[nodiscard]] bool is_supported(const Schedule& schedule, const ExpertsSpec& spec);

}  // namespace moesaic::hopper
