#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "routing/logits_call.hpp"

/// Which GPU kernel computes the logits.
///
/// A token's bits must not depend on that choice, so both tensor-core kernels sum in one order: each segment of the
/// hidden channels from zero, 16 channels an instruction; then the segments, ascending; then the bias.
namespace moesaic::routing::gpu {

inline constexpr int kSegment = 256;

/// Tensor cores multiply like with like, and a weight is never rounded to suit them.
inline bool suits_tensor_cores(const LogitsCall& call) {
  return (call.experts == 0 || call.weight.dtype == call.x.dtype) &&
         (!call.has_shared_gate() || call.shared_gate.dtype == call.x.dtype);
}

/// For few tokens: a cluster for each small tile, a warp for each segment.
struct Spread {
  static constexpr int kCluster = 8;
  static constexpr int kMaxWarps = 4;
  static constexpr int kMaxSegments = kCluster * kMaxWarps;
  static constexpr int kOutputs = 16;
  static constexpr int kTokens = 32;
  /// Small tiles read their operands many times. From here on that costs more than leaving SMs idle does.
  static constexpr int kMaxTiles = 72;

  static bool suits(const LogitsCall& call) {
    return call.hidden <= kMaxSegments * kSegment &&
           ceil_div(call.outputs(), kOutputs) * ceil_div(call.tokens, kTokens) <= kMaxTiles;
  }
};

/// For many tokens: a block for each tile, over all the channels.
struct Tile {
  int tokens;
  int outputs;

  /// The shared gate lies elsewhere in memory, so it has a tile of its own.
  [[nodiscard]] int across(const LogitsCall& call) const {
    return ceil_div(call.experts, outputs) + (call.has_shared_gate() ? 1 : 0);
  }
  [[nodiscard]] int down(const LogitsCall& call) const { return ceil_div(call.tokens, tokens); }
};

inline constexpr std::array<Tile, 4> kTiles{{{128, 128}, {128, 64}, {64, 64}, {64, 16}}};

/// The index of the tile with which the busiest SM loads the fewest rows.
inline std::size_t best_tile(const LogitsCall& call, int sm_count) {
  const auto rows_loaded = [&](const Tile& tile) {
    return ceil_div(tile.across(call) * tile.down(call), sm_count) * (tile.tokens + tile.outputs);
  };
  return std::ranges::min_element(kTiles, {}, rows_loaded) - kTiles.begin();
}

}  // namespace moesaic::routing::gpu
