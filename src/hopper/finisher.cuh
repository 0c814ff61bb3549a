#pragma once

#include "hopper/block_state.cuh"

/// The finisher warp tells other blocks that a task is done. That takes a fence of about a microsecond, which the
/// consumers spend on their next task.
namespace moesaic::hopper {

/// Turns the staged group of h into FP8, as atom `group` in global memory.
__device__ __forceinline__ void quantize_staging(const Parameters& p, const Tile& tile, int group) {
  const ScaleRule rule = p.scale_rule(kSecondGemm);
  const AtomRows staging = staging_of(p);
  const int part = ptx::lane() % kGroupLanes;
#pragma unroll 1
  for (int base = 0; base < tile.rows; base += 32 / kGroupLanes) {
    const int row = base + ptx::lane() / kGroupLanes;
    const Fp8Piece result =
        quantize_piece(*staging.piece(row, 2 * part), *staging.piece(row, 2 * part + 1), false, rule);
    if (row < tile.rows) p.h().store(tile.first_row + row, group * kGroupLanes + part, result);
  }
}

template <class C>
__device__ void finish(const Parameters& p) {
  std::uint32_t staging_parity = 0;
  for (QueueCursor queue;; queue.advance()) {
    const Task task = queue.wait();
    const TaskRange& range = task.range;
    if (range.kind == TaskKind::stop) return;
    if (C::kWide && C::kFp8 && range.kind == TaskKind::first_gemm) {
      const int groups = p.layout.gated ? 1 : 2;
      for (int group = range.begin * groups; group < range.end * groups; ++group, staging_parity ^= 1) {
        control().staging_full.wait(staging_parity);
        if (group < p.layout.gemms[kSecondGemm].blocks) quantize_staging(p, task.tile, group);
        control().staging_empty.arrive_as_warp();
      }
    }
    int* counter = &task.progress->first_gemm[range.tile];
    if (range.kind == TaskKind::second_gemm) counter = &task.progress->second_gemm[range.slab];
    if (range.kind == TaskKind::combine)
      counter = range.slab + 2 < p.tasks.slabs ? &task.progress->combine[range.slab] : nullptr;

    queue.slot().done.wait(queue.parity());
    queue.slot().free.arrive_as_warp();
    if (ptx::lane() == 0 && counter != nullptr) ptx::count_after_writes(counter);
  }
}

}  // namespace moesaic::hopper
