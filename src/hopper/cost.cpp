#include "hopper/cost.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/cuda.hpp"
#include "hopper/arrangement.hpp"

namespace moesaic::hopper {
namespace {

using codec::kPanelRows;

// Measured on an H100.
constexpr double kClocksPerUs = 1750;
constexpr double kSmBytesPerClock = 39;      ///< from L2
constexpr double kLoadingShare = 0.15;       ///< of the loading time that shows even in a loop bound by something else
constexpr double kPromotionSlowdown = 1.15;  ///< of FP8, whose scales are applied between wgmmas
constexpr double kDecodeClocks = 310;        ///< for a lone warpgroup, 128 rows by one atom
constexpr double kFp8DecodeClocks = 600;     ///< the same, where an atom has twice the weights
constexpr double kSharedSmSlowdown = 1.4;    ///< of decoding, when two warpgroups do it at once
constexpr double kWideStageClocks = 120;     ///< for barriers and draining
constexpr double kWarpWidthShare = 0.5;      ///< of the decoding time, for a warp's second instruction in each step
constexpr double kCellShare = 0.6;           ///< of a panel's time that one of its cells takes
constexpr double kPairSlowdown = 1.04;       ///< of decoding blocks, which wait for each other
constexpr double kRereadShare = 0.3;         ///< of the cost of an expert's weights, for each further narrow tile
constexpr double kRowTileClocks = 900;       ///< the epilogue, and starting again
constexpr double kSortUs = 8;                ///< as a kernel of its own
constexpr double kLocalSortUsPerPair = 0.008;

/// How far an expert's popularity varies, over its mean.
constexpr double kSkew = 0.4;

/// The mean of ⌈x⌉, for a positive x of that mean and deviation.
double mean_ceiling(double mean, double deviation) {
  if (mean >= 2) return mean + 0.5;
  double sum = 1;
  for (double edge = 1; edge < mean + 4 * deviation; ++edge)
    sum += std::erfc((edge - mean) / deviation / std::numbers::sqrt2) / 2;
  return sum;
}

/// Two limits that are near each other both show.
double soft_max(double a, double b) {
  const auto eighth_power = [](double x) { return x * x * x * x * x * x * x * x; };
  return std::sqrt(std::sqrt(std::sqrt(eighth_power(a) + eighth_power(b))));
}

}  // namespace

Gpu Gpu::of(Device device) {
  constexpr double kReachedShare = 0.94;
  const GpuProperties& properties = properties_of(device);
  return {properties.sm_count, properties.l2_bytes, kReachedShare * properties.peak_bytes_per_us};
}

Load Load::of(const ExpertsSpec& spec, int tokens, int top_k) {
  const double chance = std::min(1.0, static_cast<double>(top_k) / std::max(spec.total_experts, spec.experts));
  return {std::max(1.0, chance * spec.experts * tokens),
          std::max(1.0, spec.experts * (1 - std::pow(1 - chance, tokens)))};
}

bool goes_by_cell(const Load& load, const SlotLayout& layout, Gemm gemm, int blocks) {
  // Only decoding is slow enough to be worth a second wave of tasks.
  return load.experts * layout.gemms[gemm].panels <= (layout.in_registers ? 0.7 : 0.5) * blocks;
}

CostModel::CostModel(const Workload& workload)
    : workload_(workload),
      layout_(SlotLayout::of(workload.spec)),
      load_(Load::of(workload.spec, workload.tokens, workload.top_k)) {}

Schedule CostModel::sized(int tile_rows, int tile_width, int blocks_per_sm) const {
  const MatrixLayout& down = layout_.gemms[kSecondGemm];
  const int blocks = workload_.gpu.sm_count * blocks_per_sm;
  const bool wide = tile_rows > kPanelRows;

  // Long tasks hide the claiming of the next, and four or more for each block keep the blocks level.
  const double down_kib = load_.experts * down.panels * down.blocks * layout_.block_bytes / 1024;
  const int task_kib = static_cast<int>(std::clamp(down_kib / (4 * blocks), 1.0, wide ? 128.0 : 64.0));

  // Slabs keep Y in L2 and hide its sum, but each reads h again and needs tasks for all blocks.
  constexpr int kSlabs = 4;
  const double h_bytes = load_.pairs * workload_.spec.intermediate * (layout_.is_fp8() ? 1 : 2);
  const bool h_stays = h_bytes <= static_cast<double>(workload_.gpu.l2_bytes) / 4;
  const bool in_slabs = wide && h_stays && load_.experts * down.panels / 2 >= 1.5 * kSlabs * blocks;
  return {tile_rows, tile_width, blocks_per_sm, task_kib, in_slabs ? kSlabs : 1};
}

bool CostModel::has_cell_tasks(int blocks) const {
  return goes_by_cell(load_, layout_, kFirstGemm, blocks) || goes_by_cell(load_, layout_, kSecondGemm, blocks);
}

CostModel::Tiles CostModel::tiles(const Schedule& schedule) const {
  const Geometry geometry = geometry_of(layout_, schedule);
  const int team = geometry.team_for(schedule.tile_width);
  const double mean = std::max(1.0, load_.pairs / load_.experts);
  const double deviation = std::sqrt(mean - 1 + kSkew * kSkew * (mean - 1) * (mean - 1));
  const auto pieces = [&](int size) { return mean_ceiling(mean / size, deviation / size); };
  const double count = pieces(schedule.tile_width);
  return {load_.experts * count, pieces(team * geometry.width_step) * geometry.width_step / count};
}

/// For one block of each of a thread block's panels: the slowest of loading, decoding and multiplying.
double CostModel::block_clocks(const Schedule& schedule, double width, bool by_cell) const {
  const Geometry geometry = geometry_of(layout_, schedule);
  const int team = geometry.team_for(schedule.tile_width);
  const double atoms = layout_.depth * (layout_.is_fp8() ? 1.0 : 2.0) / codec::kAtomBytes;
  const double panels = by_cell ? kCellShare : geometry.consumers;

  const double loading = schedule.blocks_per_sm *
                         (panels * layout_.block_bytes / team + width * atoms * codec::kAtomBytes) / kSmBytesPerClock;
  const double multiplying = 4 * panels * width * atoms * (layout_.is_fp8() ? kPromotionSlowdown : 1);
  double decoding = layout_.in_registers ? atoms * (layout_.is_fp8() ? kFp8DecodeClocks : kDecodeClocks) : 0;
  if (by_cell) decoding *= kCellShare;
  if (geometry.by_warp) decoding *= 1 + kWarpWidthShare * (width / geometry.width_step - 1);
  if (geometry.consumers * schedule.blocks_per_sm > 1) decoding *= kSharedSmSlowdown;
  const double busy = soft_max(multiplying, decoding) + (geometry.is_wide() ? kWideStageClocks : 0);
  return std::max(loading, busy + kLoadingShare * loading) * (team > 1 && layout_.in_registers ? kPairSlowdown : 1);
}

double CostModel::gemm_microseconds(const Schedule& schedule, Tiles tiles, Gemm gemm) const {
  const Geometry geometry = geometry_of(layout_, schedule);
  const MatrixLayout& matrix = layout_.gemms[gemm];
  const int teams = workload_.gpu.sm_count * schedule.blocks_per_sm / geometry.team_for(schedule.tile_width);
  const bool by_cell = schedule.tile_rows < kPanelRows && goes_by_cell(load_, layout_, gemm, teams);
  const double row_tiles = tiles.count * (by_cell ? 2 * matrix.panels : ceil_div(matrix.panels, geometry.consumers));
  const double each = (matrix.blocks * block_clocks(schedule, tiles.width, by_cell) + kRowTileClocks) / kClocksPerUs;

  // While there is work for all blocks, memory or the blocks set the pace. The last row tiles take their own time.
  const double reads = load_.experts + (geometry.is_wide() ? 0 : kRereadShare * (tiles.count - load_.experts));
  const double reading = reads * matrix.panels * matrix.blocks * layout_.block_bytes / workload_.gpu.bytes_per_us;
  const double steady = soft_max(reading, row_tiles / teams * each);
  const double last_wave = std::min(1.0, teams / row_tiles);
  return std::max(each, steady + std::max(0.0, each - steady * last_wave / 2) / 2);
}

double CostModel::microseconds(const Schedule& schedule) const {
  const int pairs = workload_.tokens * workload_.top_k;
  const bool sorts_locally = schedule.tile_rows <= kPanelRows && pairs <= kMaxLocalPairs;
  const Tiles all = tiles(schedule);
  return (sorts_locally ? kLocalSortUsPerPair * pairs : kSortUs) + gemm_microseconds(schedule, all, kFirstGemm) +
         gemm_microseconds(schedule, all, kSecondGemm);
}

}  // namespace moesaic::hopper
