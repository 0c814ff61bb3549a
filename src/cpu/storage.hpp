#pragma once

#include "moesaic/experts.hpp"

namespace moesaic::cpu {

/// The tensors inside `count` consecutive slots. After its header, a slot holds each of them row-major, in its stored
/// format; only biases are widened. The scalars of the header are left out.
ExpertWeights weights_in(const ExpertsSpec& spec, const void* slots, std::int64_t count);

}  // namespace moesaic::cpu
