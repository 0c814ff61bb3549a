#include "hopper/arrangement.hpp"

#include <algorithm>

#include "hopper/cost.hpp"

namespace moesaic::hopper {
namespace {

using codec::kAtomBytes;
using codec::kPanelRows;
using codec::kSwizzleBytes;

constexpr std::size_t kScratchGoal = std::size_t{500} << 20;
constexpr int kNarrowBytesInFlight = 72 << 10;
/// Leaves room for a block of the router, so that ours can start beside it.
constexpr int kMaxNarrowSharedBytes = 180 << 10;
/// L2 holds little of a larger slab of Y.
constexpr int kMaxDiscardedSlabBytes = 48 << 20;
constexpr int kCombineTaskBytes = 256 << 10;

int operand_bytes(const SlotLayout& layout) { return layout.is_fp8() ? 1 : 2; }

int max_rows(const CallShape& shape) {
  return round_up(shape.pairs() + (limits::kRowAlignment - 1) * std::min(shape.buckets, shape.pairs()),
                  limits::kRowAlignment);
}

int max_tiles(const CallShape& shape, int tile_width) {
  return std::min(shape.pairs(), shape.buckets + shape.pairs() / tile_width);
}

/// Channels of h as the first GEMM writes them and the second reads them.
std::size_t h_channels(const SlotLayout& layout) {
  const int written = layout.gemms[kFirstGemm].panels * (layout.gated ? codec::kCellRows : kPanelRows);
  return std::max(written, layout.gemms[kSecondGemm].blocks * layout.depth);
}

/// Gathering costs the main loop about a tenth, each time a row is read. Copying it once is cheaper for wide experts
/// that have enough tokens to keep the tensor cores busy.
bool gains_from_permuting(const SlotLayout& layout, int pairs, int experts) {
  return layout.gemms[kFirstGemm].panels >= 32 && pairs >= 256 * experts;
}

struct ScratchNeeds {
  CallShape shape;
  int tile_width;
  bool fp8_h;
  bool permuted;
};

/// Everything but Y, which comes last.
ScratchLayout fixed_scratch(const SlotLayout& layout, const ScratchNeeds& needs) {
  ScratchLayout scratch{};
  const auto reserve = [&](std::size_t count, std::size_t each) {
    const std::size_t offset = scratch.y;
    scratch.y += round_up<std::size_t>(count * each, 256);
    return offset;
  };
  const CallShape& shape = needs.shape;
  const int tiles = max_tiles(shape, needs.tile_width);
  const int staged_rows = needs.permuted ? max_rows(shape) : (shape.staged ? shape.tokens : 0);
  const std::size_t scale_bytes = layout.is_fp8() ? sizeof(float) : 0;
  scratch.progress = reserve(1 + 2 * kMaxSlabs + tiles, sizeof(int));
  scratch.histograms = reserve(shape.buckets, kMaxSortChunks * sizeof(int));
  scratch.tiles = reserve(tiles, sizeof(Tile));
  scratch.entries = reserve(shape.pairs(), sizeof(int));
  scratch.targets = reserve(shape.pairs(), 2 * sizeof(int));
  scratch.x = reserve(staged_rows, x_row_bytes(layout));
  scratch.x_scales = reserve(staged_rows, layout.gemms[kFirstGemm].blocks * scale_bytes);
  scratch.h = reserve(max_rows(shape), h_channels(layout) * (needs.fp8_h ? 1 : 2));
  scratch.h_scales = reserve(max_rows(shape), layout.gemms[kSecondGemm].blocks * scale_bytes);
  return scratch;
}

/// The columns of Y that may exist at a time. Each slab reads h again, so Y gets more room where h is large.
int y_column_budget(const SlotLayout& layout, const CallShape& shape, std::size_t fixed_bytes) {
  const std::size_t columns = std::size_t{kPanelRows} * layout.gemms[kSecondGemm].panels;
  const std::size_t within_goal =
      (kScratchGoal - std::min(kScratchGoal, fixed_bytes)) / (2 * std::size_t{1} * max_rows(shape));
  const std::size_t least = 2 * round_up<std::size_t>(ceil_div<std::size_t>(columns, kMaxSlabs), kPieceColumns);
  return static_cast<int>(std::min(columns, std::max({within_goal, 2 * h_channels(layout), least})));
}

int slab_columns(int columns, int budget, int wanted_slabs) {
  const int wanted = round_up(ceil_div(columns, wanted_slabs), kPieceColumns);
  return budget >= columns ? wanted : std::min(wanted, budget / 2 / kPieceColumns * kPieceColumns);
}

int span_of(const SlotLayout& layout, Gemm gemm, int task_kib, int tile_rows, int row_tiles) {
  const std::int64_t tile_bytes = std::int64_t{layout.gemms[gemm].blocks} * layout.block_bytes * tile_rows / kPanelRows;
  const int wanted =
      static_cast<int>(std::min<std::int64_t>(row_tiles, ceil_div(std::int64_t{task_kib} << 10, tile_bytes)));
  return ceil_div(row_tiles, ceil_div(row_tiles, wanted));
}

TaskList task_list(const SlotLayout& layout, const CallShape& shape, const Schedule& schedule, const Arrangement& plan,
                   int slab) {
  const Geometry& geometry = plan.geometry;
  const int teams = plan.blocks / plan.team;
  const int run_columns = geometry.run_pieces() * kPieceColumns;
  const auto rows_of = [&](Gemm gemm) {
    return plan.by_cell[gemm] ? codec::kCellRows : geometry.consumers * kPanelRows;
  };
  const int first_rows = rows_of(kFirstGemm);
  const int second_rows = rows_of(kSecondGemm);
  TaskList tasks{};
  tasks.first_row_tiles = ceil_div(layout.gemms[kFirstGemm].panels * kPanelRows, first_rows);
  tasks.first_span = span_of(layout, kFirstGemm, schedule.task_kib, first_rows, tasks.first_row_tiles);
  tasks.second_row_tiles = ceil_div(layout.gemms[kSecondGemm].panels * kPanelRows, second_rows);
  tasks.slab_row_tiles = std::min(slab / second_rows, tasks.second_row_tiles);
  tasks.second_span = span_of(layout, kSecondGemm, schedule.task_kib, second_rows, tasks.slab_row_tiles);
  tasks.slabs = ceil_div(tasks.second_row_tiles, tasks.slab_row_tiles);
  tasks.slab_columns = tasks.slab_row_tiles * second_rows;
  tasks.slab_runs = Divisor::of(ceil_div(tasks.slab_columns, run_columns));
  tasks.combine_items = shape.summed_tokens.value_or(shape.unreduced ? 0 : shape.tokens) * tasks.slab_runs.value;
  const int item_bytes = 2 * run_columns * (shape.choices + 1);
  const int items = std::min(ceil_div(tasks.combine_items, teams), plan.team * kCombineTaskBytes / item_bytes);
  tasks.combine_span = round_up(std::max(items, 1), plan.team * geometry.consumer_warps());
  tasks.combine_lag = 2 * teams;
  tasks.complete();
  if (shape.summed_tokens) tasks.combine_tasks = std::max(tasks.combine_tasks, 1);
  return tasks;
}

/// About what memory delivers during the sort. Blocks that decode their weights are too slow to catch up on as much.
HeadStart head_start(const SlotLayout& layout, int pairs, int blocks_per_sm) {
  const MatrixLayout& matrix = layout.gemms[kFirstGemm];
  const int kib_per_sm = (pairs <= kMaxWarpPairs ? 48 : 96) - (layout.in_registers ? 32 : 0);
  return {Divisor::of(matrix.panels), Divisor::of(pairs), matrix.blocks * layout.block_bytes,
          (kib_per_sm << 10) / blocks_per_sm};
}

}  // namespace

int x_row_bytes(const SlotLayout& layout) {
  return layout.gemms[kFirstGemm].blocks * layout.depth * operand_bytes(layout);
}

Geometry geometry_of(const SlotLayout& layout, const Schedule& schedule) {
  return Geometry::of(schedule.tile_rows > kPanelRows, layout.operand, layout.in_registers, layout.depth);
}

SharedLayout shared_layout(const SlotLayout& layout, const Schedule& schedule, int local_pairs, int local_tiles) {
  const Geometry geometry = geometry_of(layout, schedule);
  SharedLayout shared{};
  shared.bytes = (kSharedBytes + kSharedReservedBytes) / schedule.blocks_per_sm - kSharedReservedBytes;
  if (!geometry.is_wide()) shared.bytes = std::min(shared.bytes, kMaxNarrowSharedBytes);
  const int width = schedule.tile_width / geometry.team_for(schedule.tile_width);
  shared.atom_bytes = width * kAtomBytes;
  shared.stage_tokens = round_up(geometry.consumers * geometry.stage_blocks * layout.block_bytes, kSwizzleBytes);
  shared.stage_bytes = shared.stage_tokens + width * geometry.stage_blocks * layout.depth * operand_bytes(layout);

  const int scale_bytes = layout.is_fp8() ? 4 * geometry.stage_blocks * width : 0;
  const int staging_bytes = layout.is_fp8() && geometry.is_wide() ? 2 * shared.atom_bytes : 0;
  const int table_bytes = layout.lookup ? 256 * 8 : 0;
  const int tile_bytes = local_tiles * static_cast<int>(sizeof(Tile));
  const int fixed = kControlBytes + staging_bytes + table_bytes + tile_bytes + 12 * local_pairs;
  shared.stages = std::min(kMaxStages, (shared.bytes - fixed) / (shared.stage_bytes + scale_bytes));
  const int weight_bytes = geometry.stage_blocks * layout.block_bytes * schedule.tile_rows / kPanelRows;
  shared.stages_in_flight = std::clamp(kNarrowBytesInFlight / schedule.blocks_per_sm / weight_bytes, 2, shared.stages);
  shared.staging = kControlBytes + shared.stages * shared.stage_bytes;
  shared.token_scales = shared.staging + staging_bytes;
  shared.table = shared.token_scales + shared.stages * scale_bytes;
  shared.tiles = shared.table + table_bytes;
  shared.targets = shared.tiles + tile_bytes;
  shared.entries = shared.targets + 8 * local_pairs;
  return shared;
}

Arrangement arrange(const ExpertsSpec& spec, const SlotLayout& layout, const CallShape& shape, const Schedule& schedule,
                    int max_blocks) {
  Arrangement result{};
  result.geometry = geometry_of(layout, schedule);
  const bool wide = result.geometry.is_wide();
  result.team = result.geometry.team_for(schedule.tile_width);
  result.cut = {schedule.tile_width, result.team * result.geometry.width_step};
  result.blocks = std::max(1, max_blocks / result.team) * result.team;
  if (schedule.tile_rows < kPanelRows) {
    const Load load = Load::of(spec, shape.tokens, shape.choices);
    for (const Gemm gemm : {kFirstGemm, kSecondGemm})
      result.by_cell[gemm] = goes_by_cell(load, layout, gemm, result.blocks);
  }
  result.local_sort = !wide && shape.pairs() <= kMaxLocalPairs;
  if (result.local_sort) result.head_start = head_start(layout, shape.pairs(), schedule.blocks_per_sm);
  result.max_tiles = max_tiles(shape, schedule.tile_width);
  result.max_rows = max_rows(shape);
  result.shared = result.local_sort ? shared_layout(layout, schedule, shape.pairs(), result.max_tiles)
                                    : shared_layout(layout, schedule, 0, 0);

  // Narrow blocks have the time to quantise tokens as they load them.
  result.permuted = wide && !shape.sparse && gains_from_permuting(layout, shape.pairs(), spec.experts);
  ScratchNeeds needs{shape, schedule.tile_width, wide && layout.is_fp8(), result.permuted};
  result.staged = needs.shape.staged = !shape.delivered && (shape.staged || needs.fp8_h || result.permuted);
  result.scratch = fixed_scratch(layout, needs);

  const int columns = round_up(spec.hidden, kPanelRows);
  const int budget = shape.unreduced ? columns : y_column_budget(layout, shape, result.scratch.y);
  const int slab = slab_columns(columns, budget, shape.unreduced && !shape.summed_tokens ? 1 : schedule.slabs);
  result.tasks = task_list(layout, shape, schedule, result, slab);
  result.tasks.kept_slabs = Divisor::of(budget >= columns ? result.tasks.slabs : budget / slab);
  result.polled = result.local_sort && !shape.unreduced && result.tasks.slabs == 1 && shape.pairs() <= kMaxPolledPairs;
  result.discards =
      2 * std::int64_t{shape.summed_tokens.value_or(shape.tokens)} * shape.choices * slab <= kMaxDiscardedSlabBytes;
  result.y_columns = shape.unreduced ? 0 : std::min(columns, result.tasks.kept_slabs.value * slab);
  result.scratch.bytes = result.scratch.y + 2 * static_cast<std::size_t>(result.max_rows) * result.y_columns;
  return result;
}

std::size_t scratch_bytes(const ExpertsSpec& spec, int tokens, int top_k) {
  const SlotLayout layout = SlotLayout::of(spec);
  const CallShape shape{
      .tokens = std::max(tokens, 1), .choices = top_k + 1, .buckets = spec.experts + 1, .staged = true};
  const std::size_t fixed = fixed_scratch(layout, {shape, limits::kRowAlignment, false,
                                                   gains_from_permuting(layout, shape.pairs(), spec.experts)})
                                .y;
  const std::size_t column_bytes = 2 * static_cast<std::size_t>(max_rows(shape));
  const std::size_t whole = fixed + column_bytes * kPanelRows * layout.gemms[kSecondGemm].panels;
  // A call that needs less of the rest gives Y more, up to the goal.
  return std::min(whole, std::max(kScratchGoal, fixed + column_bytes * y_column_budget(layout, shape, fixed)));
}

}  // namespace moesaic::hopper
