#pragma once

#include <span>
#include <vector>

#include "formats/activation.hpp"
#include "moesaic/experts.hpp"

namespace moesaic {

/// Each slot's parameters, with the defaults filled in. Refuses a parameter that the layer would ignore.
std::vector<ActivationParameters> parameters_of(const Activation& activation, const ExpertsSpec& spec);

/// The inverse of `parameters_of`.
Activation activation_from(ActivationKind kind, std::span<const ActivationParameters> slots);

}  // namespace moesaic
