#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "moesaic/experts.hpp"

namespace moesaic {

/// Refuses a scale or zero point that the layer cannot compute with. Reads the tensors where they lie, and waits for
/// `stream`. `slots` says where each expert is going, for the error.
void check_scales(const ExpertsSpec& spec, const ExpertWeights& weights, std::span<const int> slots, Stream stream);

/// The row-major position of the first of these scales, on the host, that `check_scales` would refuse.
std::optional<std::int64_t> first_unusable_scale(const Tensor& scales);

}  // namespace moesaic
