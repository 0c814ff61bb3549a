#pragma once

#include <vector>

#include "moesaic/experts.hpp"

namespace moesaic::test {

/// The tuner's candidates at several batch sizes, and every shape of thread block. Any of them must do for any batch.
/// Empty on the CPU.
std::vector<Schedule> schedules_for(const Experts& experts, int top_k);

}  // namespace moesaic::test
