#pragma once

#include <optional>

#include "moesaic/experts.hpp"

/// How a call finds the schedule that `tune` saved for it.
namespace moesaic::tuning {

/// Reads this GPU's saved choices, once a process. A layer calls it when it is made, so that no call opens a file.
void prepare(Device device);

/// Reads them again, for layers that exist already too.
void refresh(Device device);

/// The saved choice for a chunk of `tokens`, if there is one. Takes no lock, allocates nothing and calls no CUDA.
std::optional<Schedule> saved_schedule(const ExpertsSpec& spec, Device device, int tokens, int top_k) noexcept;

}  // namespace moesaic::tuning
