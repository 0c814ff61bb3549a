#pragma once

#include "hopper/block_state.cuh"
#include "peer/link.cuh"
#include "ptx/copy.cuh"

/// What the warps do besides their usual work when other ranks deliver the tokens, and take the results.
namespace moesaic::hopper {

template <class C>
__device__ __forceinline__ bool is_delivered(const Parameters& p) {
  return C::kMayScatter && p.choices.is_delivered();
}

/// The next layer's router and sender fit beside a narrow block. Started with a long call, they would fetch their code
/// and weights only to lose them from L2 again. So they start when the last GEMM task has been claimed.
template <class C>
__device__ __forceinline__ bool lets_next_start_late(const Parameters& p) {
  return !C::kWide && is_delivered<C>(p) && p.choices.inbox.sums && !p.choices.inbox.shares_gpu && !p.sum.polled;
}

/// Blocks that sort for themselves may differ on a rank that came at the deadline, and so on which tasks exist.
__device__ __forceinline__ void wait_for_count_or_failure(const peer::Link& link, int& counter, int count) {
  const cuda::atomic_ref<int, cuda::thread_scope_device> seen(counter);
  peer::wait(link, peer::kTimeoutsForResults,
             [&] { return seen.load(cuda::memory_order_acquire) < count ? link.rank : peer::kNobody; });
}

/// For the first loader. Waits until all ranks have written this slab of their results; its first task tells them when
/// this one has. Consumers that poll go ahead, and rely on the deadline here.
template <class C>
__device__ __forceinline__ void unblock_sum(const Parameters& p, const Task& task, QueueSlot& slot) {
  const peer::Link& link = p.choices.inbox.link;
  const bool polls = !C::kWide && p.sum.polled;
  if (polls) slot.unblocked.arrive_as_warp();
  ptx::prefetch_to_l2(&link.own->fault);  // the weights have pushed it out
  peer::wait_for_greetings(link, control().call, p.choices.inbox.most_tokens);
  if (!polls || link.ranks > 1) {
    const int slab = task.range.slab;
    const bool first = task.range.begin == 0;
#pragma unroll 1
    for (int written = first ? 0 : slab; written <= slab; ++written) {
      wait_for_count_or_failure(link, task.progress->second_gemm[written],
                                p.team * *plan_of<C>(p).tile_count * p.tasks.tasks_per_tile(written));
    }
    // In columns, since the ranks' slabs may differ.
    const int left = ceil_div(max(p.sum.hidden - (slab + 1) * p.tasks.slab_columns, 0), kPieceColumns);
    if (first) peer::raise_all_sent(link, peer::level(control().call, left));
    peer::wait_for_all_sent(link, peer::level(control().call, left));
  }
  if (!polls) slot.unblocked.arrive_as_warp();
}

/// For a consumer warp that has ended. After a failure no one knows which parts were summed, so each fills them all.
__device__ __forceinline__ void spoil_if_failed(const Parameters& p) {
  const Inbox& inbox = p.choices.inbox;
  if (!inbox.sums || !peer::has_failed(inbox.link)) return;
  for (int token = 0; token < inbox.own_tokens; ++token)
    peer::spoil<uint4>(p.sum.out.row(token), 2 * p.sum.hidden, ptx::lane(), 32);
}

}  // namespace moesaic::hopper
