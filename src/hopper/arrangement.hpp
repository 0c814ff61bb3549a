#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "hopper/geometry.hpp"
#include "hopper/layout.hpp"
#include "hopper/tasks.hpp"
#include "moesaic/launch.hpp"

/// Where everything of one call lies, in scratch and in shared memory, and how its work is cut.
namespace moesaic::hopper {

/// Shared memory that one block may have, and what each block costs besides.
inline constexpr int kSharedBytes = 232448;
inline constexpr int kSharedReservedBytes = 1024;
inline constexpr int kControlBytes = 1024;
/// Room for the sort's own arrays, which borrow the ring before it is used.
inline constexpr int kSortBytes = 40 * 1024;
inline constexpr int kMaxSortChunks = 64;
/// One warp sorts so many.
inline constexpr int kMaxWarpPairs = 32;
/// With more, marking Y costs what polling it saves.
inline constexpr int kMaxPolledPairs = 128;

struct CallShape {
  int tokens = 0;
  int choices = 0;         ///< for each token, a fused shared expert included
  int buckets = 0;         ///< experts, likewise
  bool staged = false;     ///< x cannot be read as it is
  bool unreduced = false;  ///< Y does not lie in scratch
  bool sparse = false;     ///< most tokens may be absent
  bool delivered = false;  ///< its senders have staged x
  /// Where Y is `unreduced`, the tokens that are summed nevertheless, in one task at least.
  std::optional<int> summed_tokens{};

  [[nodiscard]] int pairs() const { return tokens * choices; }
};

/// Byte offsets in a block's shared memory. The ring of stages starts at kControlBytes.
struct SharedLayout {
  int stages;
  int stages_in_flight;  ///< of a narrow block's weights; more would only queue, and delay every other access
  int stage_bytes;
  int stage_tokens;  ///< within a stage, after the weights
  int atom_bytes;    ///< one atom of the widest tile
  int staging;       ///< h on its way to FP8
  int token_scales;  ///< float [stage][block][token]
  int table;
  int tiles;  ///< with the next two, the sort's result where blocks sort for themselves
  int entries;
  int targets;
  int bytes;
};

/// Byte offsets in scratch.
struct ScratchLayout {
  std::size_t progress;  ///< with the next four, the sort's result where a kernel of its own makes it
  std::size_t histograms;
  std::size_t tiles;
  std::size_t entries;
  std::size_t targets;
  std::size_t x;
  std::size_t x_scales;
  std::size_t h;
  std::size_t h_scales;
  std::size_t y;
  std::size_t bytes;
};

struct Arrangement {
  Geometry geometry;
  TileCut cut;
  TaskList tasks;
  HeadStart head_start;
  SharedLayout shared;
  ScratchLayout scratch;
  int blocks;
  int team;
  bool local_sort;
  std::array<bool, 2> by_cell;  ///< for each GEMM
  bool polled;                  ///< with the next, see Sum
  bool discards;
  bool staged;
  bool permuted;  ///< staged with a row for each pair, not each token
  int max_tiles;
  int max_rows;
  int y_columns;  ///< of the slabs that are kept at a time
};

/// Of x when it is staged.
int x_row_bytes(const SlotLayout& layout);
Geometry geometry_of(const SlotLayout& layout, const Schedule& schedule);
SharedLayout shared_layout(const SlotLayout& layout, const Schedule& schedule, int local_pairs, int local_tiles);
Arrangement arrange(const ExpertsSpec& spec, const SlotLayout& layout, const CallShape& shape, const Schedule& schedule,
                    int max_blocks);

}  // namespace moesaic::hopper
