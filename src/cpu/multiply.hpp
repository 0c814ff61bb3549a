#pragma once

#include <cstdint>
#include <span>

#include "moesaic/experts.hpp"

namespace moesaic::cpu {

/// Token counts are padded to a multiple of this. Eigen then treats every token alike, so that its bits depend neither
/// on its place in the batch nor on the batch's size.
inline constexpr int kTokenStep = 8;
/// Weight rows in one product. It divides every width.
inline constexpr int kPanelRows = 32;

/// product[t, n] = Σ_c W[first_row + n, c] · inputs[t, c], for n < kPanelRows. All is row-major. `weights` is one
/// stored expert, whose tensor scale and bias are left to the caller.
void multiply(const Weights& weights, const ExpertsSpec& spec, std::int64_t first_row, std::span<const float> inputs,
              std::span<float> product);

}  // namespace moesaic::cpu
