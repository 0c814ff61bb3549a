#pragma once

#include "formats/codec/panel.hpp"

namespace moesaic::hopper {

/// The two shapes of a thread block. A narrow one has one consumer warpgroup and serves experts with few tokens; a
/// wide one has two, which share their tokens.
struct Geometry {
  int consumers;     ///< warpgroups, each with its own panel
  int loaders;       ///< warps that take turns to fetch a stage's tokens
  int stage_blocks;  ///< blocks of each panel in a stage
  int width_step;
  int max_width;       ///< limited by the registers that accumulators may take
  int max_blocks = 1;  ///< on one SM
  /// Tokens are wgmma's A operand and weights its B. A thread then needs the FP8 scales of 4 tokens, not of 32.
  bool transposed = false;
  /// Each warp multiplies on its own. For a few tokens, wgmma's fences and waits take as long as decoding does.
  bool by_warp = false;

  static constexpr Geometry of(bool wide, DType operand, bool in_registers, int depth) {
    const bool fp8 = operand == DType::e4m3;
    if (wide && fp8 && !in_registers) return {2, 2, 1, 64, 128, 1, true};
    if (wide) return {2, 2, 1, 16, fp8 ? 128 : (in_registers ? (depth > 64 ? 128 : 160) : 192)};
    if (in_registers) return {1, 2, 256 / depth, 8, 16, 2, false, !fp8};
    return {1, fp8 ? 4 : 2, 2, 8, 16};
  }

  [[nodiscard]] constexpr bool is_wide() const { return consumers == 2; }
  [[nodiscard]] constexpr int consumer_warps() const { return 4 * consumers; }
  /// Consumers, loaders, the scheduler and the finisher.
  [[nodiscard]] constexpr int threads() const { return 32 * (consumer_warps() + loaders + 2); }

  /// Loads that a warp of the weighted sum has in flight for each choice.
  [[nodiscard]] constexpr int run_pieces() const { return consumers; }

  /// A tile that is too wide for one block goes to a pair, which then reads its weights from L2 once for both.
  [[nodiscard]] constexpr int team_for(int tile_width) const { return tile_width > max_width ? 2 : 1; }

  /// The instruction width that serves a tile of `rows` tokens.
  [[nodiscard]] constexpr int width_for(int rows) const { return round_up(rows, width_step); }
};

/// Output columns that a warp sums with one load for each choice.
inline constexpr int kPieceColumns = 256;
inline constexpr int kMaxStages = 10;
inline constexpr int kMaxSlabs = 32;
/// Up to this many (token, choice) pairs, every narrow block sorts them itself and a call is one launch.
inline constexpr int kMaxLocalPairs = 1024;

}  // namespace moesaic::hopper
