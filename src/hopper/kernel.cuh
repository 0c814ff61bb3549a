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
  const std::uint64_t call = p.choices.begin_kernel<C::kMayScatter>(lets_next_start_late<C>(p));
  if (is_delivered<C>(p) && threadIdx.x == 0) control().call = call;
  set_up_block<C>(p, warp);
  if (!is_rehearsing<C>(p, warp)) p.choices.wait_for_turn<C::kMayScatter>(call, !C::kWide && p.local_sort);

  const std::uint32_t ticket = warp == kScheduler ? draw_ticket<C>(p) : 0;
  if constexpr (!C::kWide) {
    if (p.local_sort) plan_in_block<C>(p, warp, warp == kScheduler, call);
  }

  if (warp < C::kConsumerWarps) {
    if constexpr (C::kWide) ptx::grow_registers<C::kTransposed ? 224 : 232>();
    Consumer<C>(p, warp).run();
    if (is_delivered<C>(p)) spoil_if_failed(p);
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
  if (is_paired<C>(p)) ptx::leave_cluster();  // the other block may still signal this one
}

template <class Codec>
Kernel experts_kernel_for(Variant variant) {
  if (variant == Variant::wide) return experts_kernel<Config<Codec, Variant::wide>>;
  if (variant == Variant::narrow) return experts_kernel<Config<Codec, Variant::narrow>>;
  return experts_kernel<Config<Codec, Variant::narrow_scattering>>;
}

}  // namespace moesaic::hopper
