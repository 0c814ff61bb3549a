#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "bench/plain_experts.hpp"

namespace moesaic::bench {

/// A block of random weights, beside the plain ones that it was packed from.
struct RandomBlock {
  RandomBlock(const Model& model, Device device, std::uint64_t seed);

  /// Fills `ids` and `gates` as the block's router will, from float32 logits of float32 `x` [T, H].
  void route(const Tensor& x, const Tensor& ids, const Tensor& gates) const;
  /// Adds to `sums` what the shared expert gives for float32 `x`, if there is one.
  void add_shared_reference(const Tensor& x, std::span<float> sums) const;
  /// What the router and the shared expert add to a call.
  [[nodiscard]] Work work_beside_experts(int tokens) const;

  PlainExperts routed;
  std::optional<PlainExperts> shared;
  Matrices router_weight;
  std::optional<Matrices> shared_gate;
  Block block;
};

}  // namespace moesaic::bench
