#pragma once

#include <optional>
#include <vector>

#include "checkpoint/projection.hpp"
#include "checkpoint/values.hpp"
#include "moesaic/checkpoint.hpp"

namespace moesaic::checkpoint {

enum class Role : std::uint8_t { routed, shared };

/// The experts as config.json alone describes them. The result may be beyond the limits.
ExpertsSpec declared_spec(const Architecture& model, const Quantizer& quantizer, Role role);

/// The routed experts of a block, or its shared one, with every tensor found and its type and shape checked.
class StoredExperts {
 public:
  StoredExperts(const Architecture& model, const Quantizer& quantizer, BlockTensors& tensors, Role role);

  /// Settles the math, and with it the static scales that are needed. Throws if the experts cannot run so.
  void choose_math(std::optional<Math> requested);

  [[nodiscard]] const ExpertsSpec& spec() const { return spec_; }
  [[nodiscard]] Experts load(const Activation& activation, const LoadOptions& options,
                             const std::optional<Share>& share = {}) const;

 private:
  void adopt_encoding();
  [[nodiscard]] std::vector<float> largest_input_scales() const;

  const Quantizer& quantizer_;
  std::vector<Projection> projections_;  ///< gate if there is one, up, down
  ExpertsSpec spec_;
};

}  // namespace moesaic::checkpoint
