#pragma once

#include "hopper/block_state.cuh"
#include "hopper/combine.cuh"

/// The finisher warp tells other blocks that a task is done. That takes a fence of about a microsecond, which the
/// consumers spend on their next task.
namespace moesaic::hopper {

/// Turns the staged group of h into FP8, as atom `group` in global memory.
template <class C>
__device__ __forceinline__ void quantize_staging(const Parameters& p, const Tile& tile, int group) {
  const ScaleRule rule = p.scale_rule(kSecondGemm);
  const AtomRows staging = staging_of(p);
  const int part = ptx::lane() % kGroupLanes;
  constexpr int kPassRows = 32 / kGroupLanes;
  constexpr int kPasses = C::kTransposed ? 2 : 1;  // side by side, as far as the warp has registers
  static_assert(kPasses * kPassRows <= limits::kRowAlignment);
#pragma unroll 1
  for (int base = 0; base < tile.rows; base += kPasses * kPassRows) {
    const int first_row = base + ptx::lane() / kGroupLanes;
    Sixteen values[kPasses];
    float largest[kPasses];
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const int row = first_row + i * kPassRows;
      values[i] = {*staging.piece(row, 2 * part), *staging.piece(row, 2 * part + 1)};
    }
#pragma unroll
    for (int i = 0; i < kPasses; ++i) largest[i] = group_max(values[i].template largest<DType::bf16>());
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      // Rows up to the next multiple of 8 are padding that belongs to this tile.
      p.h().store(tile.first_row + first_row + i * kPassRows, group * kGroupLanes + part,
                  values[i].template encode<DType::bf16>(largest[i], rule));
    }
  }
}

/// The row tiles of the first GEMM share out the marking of their tile's rows of Y.
__device__ __forceinline__ void mark_unwritten(const Parameters& p, const Task& task) {
  const int pieces = p.sum.hidden / 8;
  const int share = ceil_div(pieces, p.tasks.first_row_tiles);
  const int end = min(task.range.end * share, pieces);
#pragma unroll 1
  for (int row = task.tile.first_row; row < task.tile.first_row + task.tile.rows; ++row) {
#pragma unroll 1
    for (int piece = task.range.begin * share + ptx::lane(); piece < end; piece += 32) {
      reinterpret_cast<uint4*>(p.sum.y.row(row))[piece] = {kUnwritten, kUnwritten, kUnwritten, kUnwritten};
    }
  }
}

/// The count that a finished task adds to, or null if nothing waits for it.
template <class C>
__device__ __forceinline__ int* counter_of(const Parameters& p, const Task& task) {
  const TaskRange& range = task.range;
  if (range.kind == TaskKind::first_gemm) return &task.progress->first_gemm[range.tile];
  if (range.kind == TaskKind::second_gemm) return polls_y<C>(p) ? nullptr : &task.progress->second_gemm[range.slab];
  return range.slab + p.tasks.kept_slabs.value < p.tasks.slabs ? &task.progress->combine[range.slab] : nullptr;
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
        if (group < p.layout.gemms[kSecondGemm].blocks) quantize_staging<C>(p, task.tile, group);
        control().staging_empty.arrive_as_warp();
      }
    }
    if (polls_y<C>(p) && range.kind == TaskKind::first_gemm) mark_unwritten(p, task);

    int* const counter = counter_of<C>(p, task);
    queue.slot().done.wait(queue.parity());
    queue.slot().free.arrive_as_warp();
    if (ptx::lane() == 0 && counter != nullptr) ptx::count_after_writes(counter);
  }
}

}  // namespace moesaic::hopper
