#pragma once

#include "hopper/block_state.cuh"
#include "hopper/ptx/copy.cuh"

/// The scheduler warp claims tasks and streams their weights. Weights depend on nothing, so it runs ahead of the rest.
namespace moesaic::hopper {

/// Only lane 0's result means anything.
__device__ __forceinline__ std::uint32_t draw_ticket(const Parameters& p) {
  return ptx::lane() == 0 ? ptx::fetch_and_increment(&p.counters->ticket) : 0;
}

template <class C>
__device__ void stream_weights(const Parameters& p, const Task& task, RingCursor& ring) {
  const MatrixLayout& matrix = p.layout.gemms[task.gemm()];
  const std::uint64_t policy = ptx::cache_policy(task.tile.alone != 0);
  const int lane = ptx::lane();
  const int block_bytes = p.layout.block_bytes;
  for (int row_tile = task.range.begin; row_tile < task.range.end; ++row_tile) {
    const int panels = min(C::kConsumers, matrix.panels - row_tile * C::kConsumers);
    const std::size_t first = static_cast<std::size_t>(row_tile * C::kConsumers + lane) * matrix.blocks;
    for (int block = 0; block < matrix.blocks; block += C::kStageBlocks, ring.advance(p)) {
      const int blocks = min(C::kStageBlocks, matrix.blocks - block);
      ring.wait_for_earlier_weights(p);
      ring.wait_until_empty();
      if (lane == 0) {
        ring.weights_landed().arrive_expecting(panels * blocks *
                                               (block_bytes + (C::Codec::kBlockScales ? kBlockScaleBytes : 0)));
      }
      if (lane < panels) {
        ptx::copy_bulk(ring.weights(p) + lane * C::kStageBlocks * block_bytes,
                       task.slot + matrix.data + (first + block) * block_bytes, blocks * block_bytes,
                       ring.weights_landed(), policy);
        if constexpr (C::Codec::kBlockScales) {
          ptx::copy_bulk(&control().block_scales[ring.stage][lane],
                         task.slot + matrix.block_scales + (first + block) * kBlockScaleBytes,
                         blocks * kBlockScaleBytes, ring.weights_landed(), ptx::cache_policy(false));
        }
      }
      __syncwarp();
    }
  }
}

/// Every block draws one ticket past the end. Whoever draws the last hands the counters on to the next call.
__device__ inline void hand_on_counters(const Parameters& p, int tickets_past_end, int set) {
  if (tickets_past_end == 0) {
    auto* other = reinterpret_cast<uint4*>(&p.counters->sets[set ^ 1]);
    for (int i = ptx::lane(); i < sizeof(Progress) / sizeof(uint4); i += 32) other[i] = {};
  }
  if (tickets_past_end == gridDim.x - 1 && ptx::lane() == 0) p.counters->ticket = set == 0 ? Counters::kSetBit : 0;
}

template <class C>
__device__ void schedule(const Parameters& p, std::uint32_t ticket) {
  const Plan plan = plan_of<C>(p);
  const int tiles = *plan.tile_count;
  RingCursor ring;
  for (QueueCursor queue;; queue.advance(), ticket = draw_ticket(p)) {
    ticket = __shfl_sync(ptx::kWholeWarp, ticket, 0);
    const int set = ticket >> 31;
    const int index = static_cast<int>(ticket & ~Counters::kSetBit);
    Task task{.range = p.tasks.at(index, tiles), .progress = p.local_sort ? &p.counters->sets[set] : p.progress};
    const TaskKind kind = task.range.kind;
    if (kind == TaskKind::combine) {
      ptx::wait_for_count(&task.progress->second_gemm[task.range.slab],
                          tiles * p.tasks.tasks_per_tile(task.range.slab));
    } else if (kind != TaskKind::stop) {
      task.tile = plan.tiles[task.range.tile];
      task.slot = task.tile.expert == p.choices.experts ? p.shared_slot : p.slots + task.tile.expert * p.slot_stride;
    }

    QueueSlot& slot = queue.slot();
    slot.free.wait(queue.parity() ^ 1);
    if (ptx::lane() == 0) {
      slot.task = task;
      slot.published.arrive();
    }
    if (kind == TaskKind::stop) return hand_on_counters(p, index - p.tasks.size(tiles), set);

    // A block that claimed task after task while it cannot start them would leave other blocks idle.
    if (kind != TaskKind::combine) {
      stream_weights<C>(p, task, ring);
      slot.unblocked.wait(queue.parity());
    } else if (queue.position > 0) {
      const QueueCursor previous{queue.position - 1};
      previous.slot().done.wait(previous.parity());
    }
  }
}

}  // namespace moesaic::hopper
