#pragma once

#include <optional>

#include "checkpoint/stored_experts.hpp"

namespace moesaic::checkpoint {

/// A block as config.json alone describes it, with no `problem` filled in.
LayerInfo declared_block(const Architecture& model, const Quantizer& quantizer, LayerId id);

/// A block with every tensor found and its type and shape checked, and none left over.
class StoredBlock {
 public:
  StoredBlock(const Architecture& model, const Quantizer& quantizer, BlockTensors& tensors, LayerId id,
              std::optional<Math> math);

  [[nodiscard]] const LayerInfo& info() const { return info_; }
  /// With only a `share` of the routed experts, if one is given.
  [[nodiscard]] Block load(const LoadOptions& options, const std::optional<Share>& share) const;

 private:
  LayerInfo info_;
  Piece router_weight_;
  std::optional<Piece> selection_bias_;
  std::optional<Piece> logit_bias_;
  std::optional<Piece> table_;
  std::optional<Piece> shared_gate_;
  StoredExperts routed_;
  std::optional<StoredExperts> shared_;
};

}  // namespace moesaic::checkpoint
