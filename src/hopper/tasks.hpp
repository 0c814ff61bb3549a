#pragma once

#include <cstdint>

#include "base/portable.hpp"
#include "moesaic/limits.hpp"

namespace moesaic::hopper {

/// Division by one multiplication, for operands whose product is under 2^31.
struct Divisor {
  int value;
  std::uint32_t reciprocal;

  static Divisor of(int value) { return {value, (1U << 31) / static_cast<std::uint32_t>(value) + 1}; }

  friend MOESAIC_SHARED int operator/(int number, Divisor by) {
    return static_cast<int>(std::uint64_t{static_cast<std::uint32_t>(2 * number)} * by.reciprocal >> 32);
  }
};

/// Some of one expert's tokens: what one instruction width covers.
struct alignas(16) Tile {
  std::int16_t expert;
  std::int16_t alone;  ///< the expert has no other tile, so its weights are read once
  std::int32_t rows;
  std::int32_t first_entry;  ///< in the sorted list of pairs
  std::int32_t first_row;    ///< in h and Y, where each expert starts at a multiple of limits::kRowAlignment

  /// The first half ends at a multiple of `step`, so the second may be empty.
  [[nodiscard]] MOESAIC_SHARED Tile half(bool first, int step) const {
    const int middle = round_up((rows + 1) / 2, step);
    const int before = middle < rows ? middle : rows;
    if (first) return {expert, alone, before, first_entry, first_row};
    return {expert, alone, rows - before, first_entry + before, first_row + before};
  }
};

/// Cuts an expert's rows into as few tiles as possible, of nearly equal width.
struct TileCut {
  int width;
  int step;

  [[nodiscard]] MOESAIC_SHARED int count(int rows) const {
    return rows <= width ? int{rows > 0} : ceil_div(rows, width);
  }

  /// Rows of the next tile, given those that remain and the tiles that are left to hold them.
  [[nodiscard]] MOESAIC_SHARED int next(int rows, int tiles) const {
    return tiles == 1 ? rows : round_up(ceil_div(rows, tiles), step);
  }
};

/// Memory would idle while blocks sort for themselves. So as soon as they know the first pairs' experts, they have L2
/// fetch the start of each of those panels, for whichever block gets it.
struct HeadStart {
  Divisor panels;
  Divisor pairs;
  int panel_bytes;
  int bytes;  ///< for each block

  struct Share {
    int pair;
    std::int64_t offset;  ///< in the first GEMM's data
    int bytes;            ///< not positive for none
  };

  [[nodiscard]] MOESAIC_SHARED Share of(int block) const {
    const int turn = block / panels;
    const int lap = turn / pairs;
    const int left = panel_bytes - lap * bytes;
    return {turn - lap * pairs.value, std::int64_t{block - turn * panels.value} * panel_bytes + panel_bytes - left,
            left < bytes ? left : bytes};
  }
};

enum class TaskKind : std::int32_t { first_gemm, second_gemm, combine, stop };

/// A GEMM task multiplies one tile by the row tiles [begin, end). A combine task sums the items [begin, end) of a slab.
struct TaskRange {
  TaskKind kind;
  int tile;
  int slab;
  int begin;
  int end;
};

/// The order of a call's work: the first GEMM, then the second slab by slab, each mixed with the weighted sum of the
/// slab before. A task depends only on earlier ones, so blocks that claim them in order cannot deadlock, however few of
/// them are resident.
struct TaskList {
  /// Tiles that advance through the weights side by side, so that concurrent tasks share operands in L2.
  static constexpr int kTileGroup = 8;

  int first_row_tiles;
  int first_span;  ///< row tiles in a task
  int second_row_tiles;
  int second_span;
  int slab_row_tiles;
  int slab_columns;
  Divisor slab_runs;  ///< items for each token
  int slabs;
  Divisor kept_slabs;  ///< that Y has room for
  int combine_items;   ///< in a slab; 0 for unreduced output
  int combine_span;
  int combine_lag;  ///< tasks to let pass before a slab is summed, so that its last ones have finished

  // Derived by `complete`, since divisions are slow on the device.
  int first_tasks;  ///< for each tile
  int slab_tasks;
  int last_slab_tasks;
  int combine_tasks;  ///< for each slab

  void complete() {
    first_tasks = ceil_div(first_row_tiles, first_span);
    slab_tasks = ceil_div(slab_row_tiles, second_span);
    last_slab_tasks = ceil_div(second_row_tiles - (slabs - 1) * slab_row_tiles, second_span);
    combine_tasks = ceil_div(combine_items, combine_span);
  }

  [[nodiscard]] MOESAIC_SHARED int tasks_per_tile(int slab) const {
    return slab == slabs - 1 ? last_slab_tasks : slab_tasks;
  }

  /// Where a slab starts in Y.
  [[nodiscard]] MOESAIC_SHARED int y_column(int slab) const {
    return (slab - slab / kept_slabs * kept_slabs.value) * slab_columns;
  }

  [[nodiscard]] MOESAIC_SHARED int size(int tiles) const {
    return tiles * (first_tasks + (slabs - 1) * slab_tasks + last_slab_tasks) + slabs * combine_tasks;
  }

  [[nodiscard]] MOESAIC_SHARED TaskRange at(int index, int tiles) const {
    if (index < tiles * first_tasks) {
      return gemm({TaskKind::first_gemm, 0, 0, 0, first_row_tiles}, index, tiles, first_tasks, first_span);
    }
    const int past_end = index - size(tiles);
    if (past_end >= 0) return {TaskKind::stop, 0, 0, 0, 0};
    if (past_end >= -combine_tasks) return combine(slabs - 1, past_end + combine_tasks);

    index -= tiles * first_tasks;
    if (index < tiles * tasks_per_tile(0)) return second_gemm(0, index, tiles);
    const int phase = tiles * slab_tasks + combine_tasks;
    const int slab = (index + combine_tasks) / phase;
    return mixed(slab, index + combine_tasks - slab * phase, tiles);
  }

 private:
  static MOESAIC_SHARED int least(int a, int b) { return a < b ? a : b; }

  /// Narrows `whole` to task `index`.
  static MOESAIC_SHARED TaskRange gemm(TaskRange whole, int index, int tiles, int tasks, int span) {
    const int group = tiles <= kTileGroup ? 0 : index / (kTileGroup * tasks);
    const int members = least(kTileGroup, tiles - group * kTileGroup);
    index -= group * kTileGroup * tasks;
    const int begin = whole.begin + index / members * span;
    return {whole.kind, group * kTileGroup + index % members, whole.slab, begin, least(begin + span, whole.end)};
  }

  [[nodiscard]] MOESAIC_SHARED TaskRange second_gemm(int slab, int index, int tiles) const {
    const int begin = slab * slab_row_tiles;
    const TaskRange whole{TaskKind::second_gemm, 0, slab, begin, least(begin + slab_row_tiles, second_row_tiles)};
    return gemm(whole, index, tiles, tasks_per_tile(slab), second_span);
  }

  [[nodiscard]] MOESAIC_SHARED TaskRange combine(int slab, int index) const {
    return {TaskKind::combine, 0, slab, index * combine_span, least((index + 1) * combine_span, combine_items)};
  }

  /// The sums are bound by memory and the GEMM is not, so spread evenly they overlap. They end early, because the slab
  /// after this one may reuse their part of Y.
  [[nodiscard]] MOESAIC_SHARED TaskRange mixed(int slab, int index, int tiles) const {
    const int gemms = tiles * tasks_per_tile(slab);
    const int lag = least(combine_lag, gemms);
    if (index < lag || combine_tasks == 0) return second_gemm(slab, index, tiles);
    const int room = gemms - lag - least(combine_lag, (gemms - lag) / 2);
    const int stride = room / combine_tasks + 1;
    const int turn = (index - lag) / stride;
    if (turn < combine_tasks && (index - lag) % stride == 0) return combine(slab - 1, turn);
    return second_gemm(slab, index - least(turn + 1, combine_tasks), tiles);
  }
};

}  // namespace moesaic::hopper
