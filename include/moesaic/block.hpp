#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "moesaic/experts.hpp"
#include "moesaic/router.hpp"

namespace moesaic {

struct BlockInput {
  std::optional<Tensor> x{};             ///< 16-bit [T, H]
  std::optional<Quantized> quantized{};  ///< read by the experts in place of x
  std::optional<Tensor> logits{};        ///< [T, E], in place of the router's GEMM
  Tokens tokens{};
};

/// A whole MoE block: router, experts and shared expert.
struct Block {
  Router router;
  Experts experts;
  std::optional<Buffer> router_weight{};  ///< [E, H]
  std::optional<Buffer> router_bias{};    ///< [E], added to the logits
  std::optional<Experts> shared{};        ///< one expert that every token uses
  std::optional<Buffer> shared_gate{};    ///< [1, H]: the shared expert is weighted by σ(shared_gate · x)

  /// Throws if the parts do not fit together. `forward` does this too.
  void check() const;
  /// `out` is 16-bit [T, H] and may be x.
  void forward(const BlockInput& input, const Tensor& out, const Workspace& workspace, const Launch& launch = {}) const;
  [[nodiscard]] std::size_t workspace_bytes(std::int64_t max_tokens) const;
};

}  // namespace moesaic
