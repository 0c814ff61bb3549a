#pragma once

#include "hopper/layout.hpp"
#include "hopper/planning.hpp"

namespace moesaic::hopper {

/// What a call's routing will be like, if some experts are mildly more popular than others.
struct Load {
  double pairs;    ///< whose expert is here
  double experts;  ///< that get any

  static Load of(const ExpertsSpec& spec, int tokens, int top_k);
};

/// Whether a GEMM of a schedule with 64-row tiles goes cell by cell. That doubles its tasks and their overhead, so it
/// is only for one that would leave blocks idle.
bool goes_by_cell(const Load& load, const SlotLayout& layout, Gemm gemm, int blocks);

/// Predicts the time of one workload's schedules, well enough to rank them. docs/tuning.md describes it.
class CostModel {
 public:
  explicit CostModel(const Workload& workload);

  [[nodiscard]] double microseconds(const Schedule& schedule) const;
  /// The schedule of that shape, with its tasks and slabs sized for this workload.
  [[nodiscard]] Schedule sized(int tile_rows, int tile_width, int blocks_per_sm) const;
  /// Whether 64-row tiles differ from 128-row ones on so many blocks.
  [[nodiscard]] bool has_cell_tasks(int blocks) const;
  [[nodiscard]] const SlotLayout& layout() const { return layout_; }

 private:
  struct Tiles {
    double count;
    double width;  ///< the mean of one block's instruction width
  };

  [[nodiscard]] Tiles tiles(const Schedule& schedule) const;
  [[nodiscard]] double block_clocks(const Schedule& schedule, double width, bool by_cell) const;
  [[nodiscard]] double gemm_microseconds(const Schedule& schedule, Tiles tiles, Gemm gemm) const;

  Workload workload_;
  SlotLayout layout_;
  Load load_;
};

}  // namespace moesaic::hopper
