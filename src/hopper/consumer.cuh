#pragma once

#include "hopper/combine.cuh"
#include "hopper/epilogue.cuh"
#include "hopper/multiply.cuh"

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
    const bool present = !C::kWide || panel < p_.layout.gemms[task.gemm()].panels;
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
      ring_.release();
    }
  }

  /// Each warp fetches its next item's targets while it sums the present one.
  __device__ __forceinline__ void combine(const TaskRange& range) const {
    constexpr int kColumns = C::kGeometry.combine_columns();
    const Target* targets = plan_of<C>(p_).targets + min(ptx::lane(), p_.sum.per_token - 1);
    const auto fetch = [&](int index) {
      return targets[min(index, range.end - 1) / p_.tasks.slab_runs * p_.sum.per_token];
    };
    Target next = fetch(range.begin + warp_);
#pragma unroll 1
    for (int index = range.begin + warp_; index < range.end; index += C::kConsumerWarps) {
      const Target target{next.row, p_.sum.unit_gates ? 1.0F : next.gate};
      next = fetch(index + C::kConsumerWarps);
      const Item item(p_, range.slab, index, kColumns);
      sum_choices<kColumns / 256>(p_.sum, item.token, target, item.columns);
    }
  }

  const Parameters& p_;
  const int warp_;
  RingCursor ring_;
  std::uint32_t staging_parity_ = 0;
};

}  // namespace moesaic::hopper
