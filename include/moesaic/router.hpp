#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "moesaic/launch.hpp"
#include "moesaic/tensor.hpp"

namespace moesaic {

enum class Score : std::uint8_t { softmax, sigmoid, sqrt_softplus, identity };

std::string_view name_of(Score score);
Score parse_score(std::string_view name);

/// Experts form `count` runs. A run ranks by the sum of its `rank_by` largest keys, and the best `keep` may be chosen.
struct Groups {
  int count = 1;
  int keep = 1;
  int rank_by = 2;
};

/// What a router may need to know of the batch besides its logits.
struct Tokens {
  std::optional<Tensor> ids{};    ///< int32 or int64 [T], for hash layers
  std::optional<Tensor> count{};  ///< one int32 on the device; rows from there on are padding and choose no expert
};

struct Router {
  int top_k = 0;
  Score score = Score::softmax;
  bool renormalize = false;
  std::optional<Buffer> bias{};  ///< float32 [E]; steers the choice and never enters a gate
  std::optional<Groups> groups{};
  float scale = 1.0F;
  std::optional<Buffer> table{};  ///< hash layers: int32 or int64 [vocabulary, k], each token id's experts

  /// Fills int32 `ids` and float32 `gates`, both [T, k], from `logits` [T, E].
  void route(const Tensor& logits, const Tensor& ids, const Tensor& gates, const Tokens& tokens = {},
             const Launch& launch = {}) const;
};

}  // namespace moesaic
