#pragma once

#include "hopper/delivery.cuh"
#include "hopper/weight_stream.cuh"

/// The scheduler warp claims tasks and streams their weights. Weights depend on nothing, so it runs ahead of the rest.
namespace moesaic::hopper {

/// Only lane 0's result means anything, and in a pair only the first block's.
template <class C>
__device__ __forceinline__ std::uint32_t draw_ticket(const Parameters& p) {
  const bool draws = ptx::lane() == 0 && (!is_paired<C>(p) || ptx::cluster_rank() == 0);
  return draws ? ptx::fetch_and_increment(&p.counters->ticket) : 0;
}

/// Gives a pair's second block the ticket that the first has drawn.
__device__ __forceinline__ std::uint32_t share_ticket(std::uint32_t ticket, std::uint32_t turn) {
  ptx::Barrier& mailbox = control().mailbox;
  if (ptx::cluster_rank() == 0) {
    mailbox.wait_in_cluster(~turn & 1);
    if (ptx::lane() == 0) ptx::send_to(1, &control().ticket, mailbox, ticket);
    return ticket;
  }
  if (ptx::lane() == 0) mailbox.arrive_expecting(sizeof(ticket));
  mailbox.wait_in_cluster(turn & 1);
  ticket = ptx::uniform(control().ticket);
  __syncwarp();
  if (ptx::is_elected()) ptx::arrive_in_other(mailbox);
  __syncwarp();
  return ticket;
}

/// The blocks of a pair halve a task's tokens.
template <class C>
__device__ __forceinline__ void take_half(Task& task) {
  const bool first = ptx::cluster_rank() == 0;
  if (task.range.kind == TaskKind::combine) {
    const int middle = (task.range.begin + task.range.end + 1) / 2;
    task.range.begin = first ? task.range.begin : middle;
    task.range.end = first ? middle : task.range.end;
  } else {
    task.tile = task.tile.half(first, C::kGeometry.width_step);
  }
}

/// Waits until a slab of Y is written, or where the sum polls it, until it is marked.
template <class C>
__device__ __forceinline__ void wait_for_y(const Parameters& p, const Task& task, int tiles) {
  const int slab = task.range.slab;
  if (!polls_y<C>(p))
    return ptx::wait_for_count(&task.progress->second_gemm[slab], p.team * tiles * p.tasks.tasks_per_tile(slab));
#pragma unroll 1
  for (int first = 0; first < tiles; first += 32) {
    ptx::wait_for_count(&task.progress->first_gemm[min(first + ptx::lane(), tiles - 1)], p.tasks.first_tasks);
  }
  __syncwarp();
}

/// Every team draws one ticket past the end. Whoever draws the last hands the counters on to the next call.
__device__ inline void hand_on_counters(const Parameters& p, int tickets_past_end, int set) {
  if (tickets_past_end == 0) {
    auto* other = reinterpret_cast<uint4*>(&p.counters->sets[set ^ 1]);
    for (int i = ptx::lane(); i < sizeof(Progress) / sizeof(uint4); i += 32) other[i] = {};
  }
  if ((tickets_past_end + 1) * p.team == gridDim.x && ptx::lane() == 0)
    ptx::store<ptx::Seen::in_gpu>(&p.counters->ticket, set == 0 ? Counters::kSetBit : 0);
}

template <class C>
__device__ void schedule(const Parameters& p, std::uint32_t ticket) {
  const Plan plan = plan_of<C>(p);
  const int tiles = ptx::uniform(*plan.tile_count);
  RingCursor ring;
  for (QueueCursor queue;; queue.advance(), ticket = draw_ticket<C>(p)) {
    if (is_paired<C>(p)) ticket = share_ticket(ticket, queue.position);
    ticket = ptx::uniform(ticket);
    const int set = ticket >> 31;
    const int index = static_cast<int>(ticket & ~Counters::kSetBit);
    Task task{.range = p.tasks.at(index, tiles), .progress = p.local_sort ? &p.counters->sets[set] : p.progress};
    const TaskKind kind = task.range.kind;
    if (lets_next_start_late<C>(p) && (kind == TaskKind::combine || kind == TaskKind::stop)) ptx::allow_next_kernel();
    if (kind == TaskKind::combine) {
      if (!is_delivered<C>(p)) wait_for_y<C>(p, task, tiles);
    } else if (kind != TaskKind::stop) {
      task.tile = plan.tiles[task.range.tile];
      task.slot = p.slot_of(task.tile.expert);
    }
    if (is_paired<C>(p)) take_half<C>(task);

    QueueSlot& slot = queue.slot();
    slot.free.wait(queue.parity() ^ 1);
    if (ptx::lane() == 0) slot.task = task;
    slot.published.arrive_as_warp();
    if (kind == TaskKind::stop) {
      if (!is_paired<C>(p) || ptx::cluster_rank() == 0) hand_on_counters(p, index - p.tasks.size(tiles), set);
      return;
    }

    // A block that claimed task after task while it cannot start them would leave other blocks idle.
    if (kind != TaskKind::combine) {
      if (ptx::is_elected()) WeightStream<C>(p, task, ring).run();
      __syncwarp();
    } else if (queue.position > 0) {
      const QueueCursor previous{queue.position - 1};
      previous.slot().done.wait(previous.parity());
    }
    slot.unblocked.wait(queue.parity());
  }
}

}  // namespace moesaic::hopper
