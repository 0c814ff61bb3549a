#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "bench/matrices.hpp"

namespace moesaic::bench {

/// The random weights of a model's local experts, as a checkpoint would store them.
class PlainExperts {
 public:
  PlainExperts(const Model& model, Device device, std::uint64_t seed);

  [[nodiscard]] ExpertWeights weights() const;
  [[nodiscard]] ExpertsOptions options() const;
  [[nodiscard]] double bytes_per_expert() const;
  /// Of both GEMMs, for one token on one expert.
  [[nodiscard]] double operations_per_row() const;

  /// Adds to `sums` [T, H] what the experts give in float32, on the dequantised weights, for float32 `x` [T, H] on the
  /// device and `ids` and `gates` [T, k].
  void add_reference(const Tensor& x, std::span<const std::int32_t> ids, std::span<const float> gates,
                     std::span<float> sums) const;

 private:
  struct Projection {
    Matrices matrices;
    std::optional<Matrices> bias;  ///< one matrix of [experts, outputs]
  };

  [[nodiscard]] Projection draw(int outputs, int inputs, Device device, std::uint64_t seed) const;
  /// Row i is factors[i] × expert i's product, plus its bias.
  static std::vector<float> project(const Projection& projection, std::span<const std::int32_t> experts,
                                    const Tensor& vectors, std::span<const float> factors);

  Model model_;
  std::optional<Projection> gate_;
  Projection up_;
  Projection down_;
};

}  // namespace moesaic::bench
