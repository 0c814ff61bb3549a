#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace moesaic {

/// With g and u the gate and up outputs and L the limit, a gated expert computes the product below. One that is not
/// gated applies the first factor to u alone.
enum class ActivationKind : std::uint8_t {
  silu,       ///< g'·σ(α·g') × (clip(u) + β), g' = min(g, L)
  silu_step,  ///< min(silu(g), L) × (clip(u) + β)
  gelu,       ///< gelu(g') × (clip(u) + β); likewise for the next four
  gelu_tanh,
  relu,
  relu2,
  identity,
  situ,  ///< α·tanh(g/α)·σ(g) × β·tanh(u/β)
};

std::string_view name_of(ActivationKind kind);
ActivationKind parse_activation(std::string_view name);

/// Each parameter is empty for the kind's default, one value, or one value for each local expert.
struct Activation {
  ActivationKind kind = ActivationKind::silu;
  std::vector<float> alpha{};
  std::vector<float> beta{};
  std::vector<float> limit{};
};

}  // namespace moesaic
