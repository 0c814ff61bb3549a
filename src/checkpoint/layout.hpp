#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/architecture.hpp"
#include "checkpoint/block_tensors.hpp"

namespace moesaic::checkpoint {

/// Which outputs of a tensor belong to a projection.
enum class Outputs : std::uint8_t { all, first_half, second_half, even, odd };

struct Extent {
  std::int64_t rows = 0;  ///< along the outputs
  std::int64_t columns = 0;

  bool operator==(const Extent&) const = default;
};

/// Where one projection of some experts lies in a block's tensors. Hides splitting, stacking, fusing and transposing:
/// every part comes out as one expert's matrix, with outputs along its rows.
struct Layout {
  BlockTensors* tensors = nullptr;
  std::vector<std::string> modules;  ///< its spellings, the hub's first
  Extent size;                       ///< [outputs, inputs]
  std::optional<int> experts{};      ///< absent for a shared expert
  bool stacked = false;              ///< each tensor holds all experts
  bool transposed = false;
  Outputs outputs = Outputs::all;
  bool needs_bias = false;

  /// The pattern of the first of these parts that the block has, or an empty one.
  [[nodiscard]] std::string claim(std::initializer_list<std::string_view> parts) const;
  /// The pattern that a part would have, so that asking for it reports it missing.
  [[nodiscard]] std::string expected(std::string_view part) const;

  /// The part as it is stored, less the dimension of the experts.
  [[nodiscard]] Piece whole(std::string_view pattern, int expert) const;
  /// The extent of this projection's share of a part.
  [[nodiscard]] Extent extent_of(std::string_view pattern) const;
  /// That share, which must have the given extent.
  [[nodiscard]] Piece matrix(std::string_view pattern, int expert, Extent extent) const;

  [[nodiscard]] bool is_fused() const { return outputs != Outputs::all; }
};

/// Gate (unless the activation has none), up and down.
std::vector<Layout> routed_layouts(const Architecture& model, BlockTensors& tensors);
std::vector<Layout> shared_layouts(const Architecture& model, BlockTensors& tensors);

}  // namespace moesaic::checkpoint
