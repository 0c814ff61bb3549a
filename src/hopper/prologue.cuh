#pragma once

#include "hopper/block_state.cuh"
#include "routing/warp_route.cuh"

/// With few tokens every block repeats the top-k and the sort, which is quicker than waiting for a kernel that does
/// them.
namespace moesaic::hopper {

template <class C>
__device__ __forceinline__ ChunkSort<C::kThreads>& sort_memory() {
  static_assert(sizeof(ChunkSort<C::kThreads>) <= kSortBytes);
  return *shared_at<ChunkSort<C::kThreads>>(kControlBytes);
}

/// Unreduced output promises its experts in ascending order, which takes the whole block.
__device__ __forceinline__ bool sorts_in_warp(const Parameters& p) {
  return p.choices.pairs <= kMaxWarpPairs && p.unreduced.index == nullptr;
}

/// What can be done while the previous kernel still runs.
template <class C>
__device__ __forceinline__ void set_up_block(const Parameters& p, int warp) {
  if (warp == 0) control().init<C>(ptx::lane());
  if constexpr (C::Codec::kLookup) {
    for (int i = threadIdx.x; i < C::Codec::kTableEntries; i += C::kThreads) {
      shared_at<uint2>(p.shared.table)[i] = C::Codec::table_entry(i);
    }
  }
  if constexpr (!C::kWide) {
    if (p.local_sort && !sorts_in_warp(p)) sort_memory<C>().clear(p.choices.buckets());
    if (warp == 1 && p.routing.tokens > 0) routing::prefetch_bias(p.routing.selection, ptx::lane());
  }
  ptx::fence_shared_proxy();
  __syncthreads();
  if (is_paired<C>(p)) ptx::sync_cluster();
}

template <class C>
__device__ __forceinline__ bool is_rehearsing(const Parameters& p, int warp) {
  return !C::kWide && p.routing.stand_in != nullptr && warp == C::kThreads / 32 - 1;
}

/// Leaves each choice where the sort will put its target. A warp that rehearses has yet to wait for its turn.
__device__ __forceinline__ void route_in_block(const Parameters& p, int token, bool rehearses) {
  if (token < p.routing.tokens || rehearses) {
    const routing::Selection selection = routing::rehearsal_if(rehearses, p.routing.selection, p.routing.stand_in);
    const int lane = ptx::lane();
    const int row = rehearses ? 0 : token;
    const Target shared{selection.is_padding(row) ? -1 : p.choices.experts,
                        rehearses ? 0.0F : p.choices.shared_gate(row)};
    const routing::Choice choice = routing::route_with_few_registers(selection, p.routing.map, row, lane);
    if (rehearses) {
      ptx::wait_for_previous_kernel();
    } else if (lane < p.choices.per_token.value) {
      local_plan(p).targets[token * p.choices.per_token.value + lane] =
          lane < p.choices.top_k ? Target{p.choices.slot_of(choice.id), choice.gate} : shared;
    }
  }
  __syncthreads();
}

__device__ __forceinline__ void give_head_start(const Parameters& p, int pair, int expert) {
  const HeadStart::Share share = p.head_start.of(static_cast<int>(blockIdx.x));
  // Lanes past the last pair repeat it.
  if (pair != share.pair || pair % 32 != ptx::lane() || expert < 0 || share.bytes <= 0) return;
  ptx::prefetch_bulk(p.slot_of(expert) + p.layout.gemms[kFirstGemm].data + share.offset, share.bytes);
}

/// The other warps read the plan only for tasks that the `scheduler` has published, so its own sort needs no barrier.
template <class C>
__device__ __forceinline__ void plan_in_block(const Parameters& p, int warp, bool scheduler, std::uint64_t call) {
  const Plan plan = local_plan(p);
  const bool routes = p.routing.tokens > 0;
  if (routes) route_in_block(p, warp, is_rehearsing<C>(p, warp));
  const auto choice_at = [&](int pair) {
    const Choice choice = routes ? plan.noted_choice(pair) : p.choices.at<C::kMayScatter>(pair, call);
    give_head_start(p, pair, choice.expert);
    return choice;
  };
  if (sorts_in_warp(p)) {
    if (scheduler) sort_in_warp(choice_at, p.choices.pairs, p.cut, plan);
    return;
  }
  const auto only_chunk = [](int /*expert*/, int own) { return ChunkCounts{own, 0}; };
  sort_memory<C>().run(choice_at, p.choices.buckets(), 0, p.choices.pairs, only_chunk, true, p.cut, plan, p.unreduced);
  ptx::fence_shared_proxy();  // the ring takes this memory over
  __syncthreads();
}

}  // namespace moesaic::hopper
