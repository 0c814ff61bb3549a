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
    if (p.local_sort && p.choices.pairs > 32) sort_memory<C>().clear(p.choices.buckets());
    if (warp == 1 && p.routing.tokens > 0) routing::prefetch_bias(p.routing.selection, ptx::lane());
  }
  ptx::fence_shared_proxy();
  __syncthreads();
}

/// Leaves ids and gates where the sort will put its targets, and returns choices that read them there.
__device__ __forceinline__ Choices route_in_block(const Parameters& p, int warp) {
  Target* const targets = local_plan(p).targets;
  const auto& [tokens, map, selection] = p.routing;
  if (warp < tokens) {
    const int lane = ptx::lane();
    const routing::Choice choice =
        map.per_lane <= 4   ? routing::route_with_warp<4>(selection, map, warp, lane)
        : map.per_lane <= 8 ? routing::route_with_warp<8>(selection, map, warp, lane)
                            : routing::route_with_warp<FusedRouting::kMaxPerLane>(selection, map, warp, lane);
    if (lane < p.choices.top_k) targets[warp * p.choices.per_token + lane] = {choice.id, choice.gate};
  }
  __syncthreads();
  Choices choices = p.choices;
  choices.ids = {&targets->row, 2 * choices.per_token, 2, DType::i32};
  choices.gates = {&targets->gate, 2 * choices.per_token, 2, DType::fp32};
  return choices;
}

/// The other warps read the plan only for tasks that the `scheduler` has published, so its own sort needs no barrier.
template <class C>
__device__ __forceinline__ void plan_in_block(const Parameters& p, int warp, bool scheduler) {
  const Choices choices = p.routing.tokens > 0 ? route_in_block(p, warp) : p.choices;
  const UnreducedTargets unreduced = blockIdx.x == 0 ? p.unreduced : UnreducedTargets{};
  if (choices.pairs <= 32) {
    if (scheduler) sort_in_warp(choices, p.cut, local_plan(p), unreduced);
    return;
  }
  const auto only_chunk = [](int /*expert*/, int own) { return ChunkCounts{own, 0}; };
  sort_memory<C>().run(choices, 0, choices.pairs, only_chunk, true, p.cut, local_plan(p), unreduced);
  ptx::fence_shared_proxy();  // the ring takes this memory over
  __syncthreads();
}

}  // namespace moesaic::hopper
