#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "moesaic/router.hpp"
#include "routing/selection.hpp"

namespace moesaic::routing {

/// What turns x into logits and into the shared expert's gate. Each is bf16, fp16 or float32.
struct GatingWeights {
  std::optional<Tensor> weight{};       ///< [E, H]
  std::optional<Tensor> bias{};         ///< [E]
  std::optional<Tensor> shared_gate{};  ///< [1, H]

  /// Throws unless these fit each other and tokens of `hidden` channels on `device`.
  void check(std::int64_t hidden, Device device) const;
};

/// Contiguous views into the scratch memory. `ids` and `gates` are still to be filled, by `choose` from `selection`.
struct Choices {
  Selection selection{};
  Tensor ids;                            ///< int32 [tokens, k]
  Tensor gates;                          ///< float32 [tokens, k]
  std::optional<Tensor> shared_gates{};  ///< float32 [tokens]: σ(shared_gate · x)
};

/// The routing of one call of a block. The tensors cover the whole batch.
struct BlockRouting {
  Router router;
  GatingWeights weights;
  std::optional<Tensor> x{};       ///< 16-bit [T, H]; needed for the shared gate, and where there are no logits
  std::optional<Tensor> logits{};  ///< [T, E], in place of `weights.weight` and `weights.bias`
  Tokens tokens{};

  /// Throws unless all of this can route `token_count` tokens on `device`. Launches nothing.
  void check(std::int64_t token_count, Device device) const;

  /// Scores `count` > 0 tokens from `first_token` on. Needs `check` to have passed, the device to be current, and
  /// `scratch` to be `scratch_bytes` long and aligned to 256.
  [[nodiscard]] Choices run(std::int64_t first_token, int count, void* scratch, const Launch& launch) const;
};

/// A multiple of 256. `experts` is the router weight's row count, or 0 if there is no such weight.
std::size_t scratch_bytes(std::int64_t experts, int top_k, std::int64_t tokens);

/// Loads the routing kernels on `device`, which must be current, so that no call has to. Does nothing for the CPU.
void prepare(Device device);

}  // namespace moesaic::routing
