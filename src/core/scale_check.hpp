#pragma once

#include <span>

#include "moesaic/experts.hpp"

namespace moesaic {

/// Refuses a scale or zero point that the layer cannot compute with. Reads the tensors where they lie, and waits for
/// `stream`. `slots` says where each expert is going, for the error.
void check_scales(const ExpertsSpec& spec, const ExpertWeights& weights, std::span<const int> slots, Stream stream);

}  // namespace moesaic
