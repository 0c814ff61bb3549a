#pragma once

#include "formats/codec/codecs.hpp"
#include "hopper/consumer.cuh"
#include "hopper/finisher.cuh"
#include "hopper/kernel.hpp"
#include "hopper/loader.cuh"
#include "hopper/scheduler.cuh"

namespace moesaic::hopper {

/// The whole layer as one persistent kernel. Blocks claim tasks from one ordered list (tasks.hpp), and within a block
///
///   scheduler --weights--> ring of stages --> consumers --h, Y, output--> finisher --count--> other blocks
///   loaders   --tokens---/
template <class C>
__global__ __launch_bounds__(C::kThreads, C::kWide ? 1 : 2) void experts_kernel(const __grid_constant__ Parameters p) {
  using Sort = ChunkSort<C::kThreads>;
  static_assert(sizeof(Sort) <= kSortBytes);
  constexpr int kScheduler = C::kConsumerWarps;
  constexpr int kFinisher = kScheduler + 1;
  const int warp = ptx::warp();
  Sort& sort = *shared_at<Sort>(kControlBytes);
  const bool local_sort = !C::kWide && p.local_sort;

  ptx::allow_next_kernel();
  if (warp == kScheduler) control().init<C>(ptx::lane());
  if constexpr (C::Codec::kLookup) {
    for (int i = threadIdx.x; i < C::Codec::kTableEntries; i += C::kThreads) {
      shared_at<uint2>(p.shared.table)[i] = C::Codec::table_entry(i, p.layout.options.exponent_scales);
    }
  }
  if (local_sort) sort.clear(p.choices.buckets());
  ptx::fence_shared_proxy();
  __syncthreads();
  ptx::wait_for_previous_kernel();

  const std::uint32_t ticket = warp == kScheduler ? draw_ticket(p) : 0;
  if (local_sort) {
    const auto only_chunk = [](int /*expert*/, int own) { return ChunkCounts{own, 0}; };
    sort.run(p.choices, 0, p.choices.pairs, only_chunk, true, p.cut, local_plan(p),
             blockIdx.x == 0 ? p.unreduced : UnreducedTargets{});
    ptx::fence_shared_proxy();
    __syncthreads();
  }

  if (warp < C::kConsumerWarps) {
    if constexpr (C::kWide) ptx::grow_registers<232>();
    Consumer<C>(p, warp).run();
  } else {
    if constexpr (C::kWide) ptx::shrink_registers<40>();
    if (warp == kScheduler) {
      schedule<C>(p, ticket);
    } else if (warp == kFinisher) {
      finish<C>(p);
    } else {
      Loader<C>(p, warp - kFinisher - 1).run();
    }
  }
}

template <class Codec>
Kernel experts_kernel_for(bool wide) {
  return wide ? experts_kernel<Config<Codec, true>> : experts_kernel<Config<Codec, false>>;
}

}  // namespace moesaic::hopper
