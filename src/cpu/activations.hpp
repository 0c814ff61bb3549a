#pragma once

#include <cstdint>
#include <span>

#include "moesaic/experts.hpp"

/// The values that x and h have when they meet the weights.
namespace moesaic::cpu {

/// To FP16 for that math, else to BF16.
void round_to_16_bits(std::span<float> row, Math math);

/// Rounds one token's row as the layer's math demands. `static_scale` is 0 where scales are dynamic.
void round_for_math(std::span<float> row, const ExpertsSpec& spec, float static_scale);

/// One token of x, rounded likewise. An input that is already quantised is not quantised again.
void read_token(const Input& x, std::int64_t token, std::span<float> row, const ExpertsSpec& spec, float static_scale);

}  // namespace moesaic::cpu
