#pragma once

#include "moesaic/bench.hpp"

namespace moesaic::bench {

/// Inputs that share a scale; 0 where a whole row does.
int scale_group(const Model& model);

/// The 16-bit type of this model's input and output.
DType activation_dtype(const Model& model);

}  // namespace moesaic::bench
