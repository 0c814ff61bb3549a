#pragma once

#include "hopper/combine.cuh"
#include "hopper/epilogue.cuh"
#include "hopper/multiply.cuh"
#include "hopper/ptx/copy.cuh"

/// Consumer warpgroups do the arithmetic of every task.
namespace moesaic::hopper {

template <class C>
class Consumer {
 public:
  __device__ Consumer(const Parameters& p, int warp) : p_(p), warp_(warp) {}

  __device__ __forceinline__ void run() {
    for (QueueCursor queue;; queue.advance()) {
      const Task task = queue.wait();
      if (task.range.kind == TaskKind::stop) return;
      if (task.range.kind == TaskKind::combine) {
        combine(task.range);
      } else {
#pragma unroll 1
        for (int row_tile = task.range.begin; row_tile < task.range.end; ++row_tile) gemm(task, row_tile);
      }
      queue.slot().done.arrive_as_warp();
    }
  }

 private:
  [[nodiscard]] __device__ int index() const { return C::kWide ? warp_ / 4 : 0; }

  __device__ __forceinline__ void gemm(const Task& task, int row_tile) {
    const int panel = row_tile * C::kConsumers + index();
    const bool present = !C::kWide || (panel < p_.layout.gemms[task.gemm()].panels && task.tile.rows > 0);
    const Epilogue<C> epilogue(p_, task, panel);
    Accumulators<C> totals = {};
    if (present) {
      multiply<C>(p_, task, index(), ring_, totals);
    } else {
      skip_stages(p_.layout.gemms[task.gemm()].blocks);
      if (!C::kFp8) return;  // an FP8 group of h still needs its zeros
    }

    if (task.gemm() == kSecondGemm) return epilogue.store_y(totals);
    epilogue.activate(totals);
    store_h(epilogue, task, panel, 0, totals[0]);
    if (!p_.layout.gated) store_h(epilogue, task, panel, 1, totals[1]);
  }

  __device__ __forceinline__ void store_h(const Epilogue<C>& epilogue, const Task& task, int panel, int cell,
                                          const float* values) {
    if constexpr (C::kWide && C::kFp8) {
      // An FP8 scale spans both warpgroups' channels. The finisher joins them, so neither waits for the other.
      control().staging_empty.wait(staging_parity_ ^= 1);
      epilogue.store_h(values, staging_of(p_), index(), 0);
      control().staging_full.arrive_as_warp();
    } else {
      epilogue.store_h(values, p_.h().rows, p_.layout.first_channel(panel, cell) / codec::kCellRows,
                       task.tile.first_row);
    }
  }

  __device__ void skip_stages(int blocks) {
    for (; blocks > 0; blocks -= C::kStageBlocks, ring_.advance(p_)) {
      ring_.wait_until_full();
      ring_.release<C>(p_);
    }
  }

  /// An item past the task's end is a run past the row's.
  [[nodiscard]] __device__ Run run_of(const TaskRange& range, int item) const {
    const int token = min(item, range.end - 1) / p_.tasks.slab_runs;
    const int column = (item - token * p_.tasks.slab_runs.value) * kRunColumns;
    return {token, item < range.end ? range.slab * p_.tasks.slab_columns + column : p_.sum.hidden,
            p_.tasks.y_column(range.slab) + column,
            plan_of<C>(p_).targets[token * p_.sum.per_token + min(ptx::lane(), p_.sum.per_token - 1)]};
  }

  /// Each warp fetches its next targets while it sums the present ones.
  __device__ __forceinline__ void combine(const TaskRange& range) const {
    constexpr int kRuns = C::kConsumers;
    if (range.begin == range.end) return;
    Run next[kRuns];
#pragma unroll
    for (int i = 0; i < kRuns; ++i) next[i] = run_of(range, range.begin + kRuns * warp_ + i);
#pragma unroll 1
    for (int item = range.begin + kRuns * warp_; item < range.end;) {
      item += kRuns * C::kConsumerWarps;
      Run runs[kRuns];
#pragma unroll
      for (int i = 0; i < kRuns; ++i) {
        runs[i] = next[i];
        if (p_.sum.unit_gates) runs[i].own.gate = 1.0F;
        if (item < range.end) next[i] = run_of(range, item + i);
      }
      sum_runs<!C::kWide>(p_.sum, runs);
      if constexpr (C::kWide) discard(runs);
    }
  }

  /// Y is dead once summed, so what L2 still holds of it need never reach memory.
  template <int kRuns>
  __device__ __forceinline__ void discard(const Run (&runs)[kRuns]) const {
    constexpr int kLineColumns = 64;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kRuns * kRunColumns; i += kLineColumns) {
      const Run& run = runs[i / kRunColumns];
      if (run.own.row >= 0 && run.column + i % kRunColumns < p_.sum.hidden) {
        ptx::discard_line(p_.sum.y.row(run.own.row) + 2 * (run.y_column + i % kRunColumns));
      }
    }
  }

  const Parameters& p_;
  const int warp_;
  RingCursor ring_;
  std::uint32_t staging_parity_ = 0;
};

}  // namespace moesaic::hopper
