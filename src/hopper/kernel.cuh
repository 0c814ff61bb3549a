#pragma once

#include "formats/codec/codecs.hpp"
#include "hopper/consumer.cuh"
#include "hopper/finisher.cuh"
#include "hopper/kernel.hpp"
#include "hopper/loader.cuh"
#include "hopper/prologue.cuh"
#include "hopper/scheduler.cuh"

namespace moesaic::hopper {

/// The whole layer as one persistent kernel. Blocks claim tasks from one ordered list (tasks.hpp), and within a block
///
///   scheduler --weights--> ring of stages --> consumers --h, Y, output--> finisher --count--> other blocks
///   loaders   --tokens---/
template <class C>
__global__ __launch_bounds__(C::kThreads,
                             C::kGeometry.max_blocks) void experts_kernel(const __grid_constant__ Parameters p) {
  constexpr int kScheduler = C::kConsumerWarps;
  constexpr int kFinisher = kScheduler + 1;
  const int warp = ptx::warp();
  ptx::allow_next_kernel();
  set_up_block<C>(p, warp);
  ptx::wait_for_previous_kernel();

  const std::uint32_t ticket = warp == kScheduler ? draw_ticket<C>(p) : 0;
  if constexpr (!C::kWide) {
    if (p.local_sort) plan_in_block<C>(p, warp, warp == kScheduler);
  }

  if (warp < C::kConsumerWarps) {
    if constexpr (C::kWide) ptx::grow_registers<C::kTransposed ? 224 : 232>();
    Consumer<C>(p, warp).run();
  } else {
    if constexpr (C::kWide) ptx::shrink_registers<C::kTransposed ? 56 : 40>();
    if (warp == kScheduler) {
      schedule<C>(p, ticket);
    } else if (warp == kFinisher) {
      finish<C>(p);
    } else {
      Loader<C>(p, warp - kFinisher - 1).run();
    }
  }
  if (is_paired<C>(p)) ptx::sync_cluster();  // the other block may still signal this one
}

template <class Codec>
Kernel experts_kernel_for(bool wide) {
  return wide ? experts_kernel<Config<Codec, true>> : experts_kernel<Config<Codec, false>>;
}

}  // namespace moesaic::hopper
