#pragma once

#include "hopper/combine.cuh"
#include "hopper/delivery.cuh"
#include "hopper/epilogue.cuh"
#include "hopper/multiply.cuh"
#include "ptx/copy.cuh"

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
        combine(task.range, queue);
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
    const PanelPart part = PanelPart::of<C>(p_, task.gemm(), row_tile, index());
    const bool present = !C::kWide || (part.panel < p_.layout.gemms[task.gemm()].panels && task.tile.rows > 0);
    const Epilogue<C> epilogue(p_, task, part);
    Accumulators<C> totals = {};
    if (present) {
      Multiplier<C>(p_, task, index(), part).run(ring_, totals);
    } else {
      skip_stages(p_.layout.gemms[task.gemm()].blocks);
      if (!C::kFp8) return;  // an FP8 group of h still needs its zeros
    }

    if (task.gemm() == kSecondGemm) return epilogue.store_y(totals);
    epilogue.activate(totals);
    store_h(epilogue, task, part.panel, 0, totals);
    if (!p_.layout.gated) store_h(epilogue, task, part.panel, 1, totals);
  }

  __device__ __forceinline__ void store_h(const Epilogue<C>& epilogue, const Task& task, int panel, int half,
                                          Accumulators<C>& totals) {
    if constexpr (C::kWide && C::kFp8) {
      // An FP8 scale spans both warpgroups' channels. The finisher joins them, so neither waits for the other.
      control().staging_empty.wait(ptx::uniform(staging_parity_ ^= 1));
      epilogue.store_h(totals, half, staging_of(p_), index(), 0);
      control().staging_full.arrive_as_warp();
    } else {
      const int atom = p_.layout.first_channel(panel, half) / codec::kCellRows;
      epilogue.store_h(totals, half, p_.h().rows, atom, task.tile.first_row);
    }
  }

  __device__ void skip_stages(int blocks) {
    for (; blocks > 0; blocks -= C::kStageBlocks, ring_.advance(p_)) {
      ring_.wait_until_full<C>();
      ring_.release();
    }
  }

  [[nodiscard]] __device__ Target target_of(int item) const {
    if (ptx::lane() >= p_.sum.per_token) return {-1, 0.0F};
    const Target* const targets =
        is_delivered<C>(p_) ? static_cast<const Target*>(p_.choices.inbox.targets) : plan_of<C>(p_).targets;
    return targets[item / p_.tasks.slab_runs * p_.sum.per_token + ptx::lane()];
  }

  /// Each warp fetches its next targets beside the present rows.
  __device__ __forceinline__ void combine(const TaskRange& range, QueueCursor queue) const {
    constexpr int kPieces = C::kGeometry.run_pieces();
    constexpr ptx::Seen kWriters =
        C::kWide ? ptx::Seen::later : (C::kMayScatter ? ptx::Seen::in_system : ptx::Seen::in_gpu);
    int item = range.begin + warp_;
    if (item >= range.end) return;
    const int first_column = range.slab * p_.tasks.slab_columns;
    const int columns = min(p_.tasks.slab_columns, p_.sum.hidden - first_column);
    const int first_y_column = p_.tasks.y_column(range.slab);
    if (is_delivered<C>(p_)) control().rows_landed.wait(0);
    Target next = target_of(item);
    if (is_delivered<C>(p_)) queue.slot().unblocked.wait(queue.parity());
#pragma unroll 1
    do {
      const int token = item / p_.tasks.slab_runs;
      const int offset = (item - token * p_.tasks.slab_runs.value) * kPieces * kPieceColumns;
      const Run run{token, first_column + offset, first_y_column + offset, columns - offset, next};
      item += C::kConsumerWarps;
      RunSum<kPieces, kWriters>(p_.sum, run).run([&] {
        next = target_of(min(item, range.end - 1));
        return kWriters != ptx::Seen::in_system || !p_.sum.polled || peer::fault_of(p_.choices.inbox.link) == 0;
      });
      if (C::kWide && p_.sum.discards) discard<kPieces>(p_.sum, run);
    } while (item < range.end);
  }

  const Parameters& p_;
  const int warp_;
  RingCursor ring_;
  std::uint32_t staging_parity_ = 0;
};

}  // namespace moesaic::hopper
