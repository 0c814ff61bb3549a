#pragma once

#include "hopper/loops/decoded.cuh"

namespace moesaic::hopper {

/// Decoded FP8 at widths whose totals and products leave no registers to decode a whole batch ahead.
template <class C, int kWidth, int kCells>
struct DecodedInTurnLoop {
  Accumulators<C>& totals;

  __device__ void start(const StageView<C>& /*stage*/) {}

  template <int kBlocks, class Next>
  __device__ __forceinline__ void step(const StageView<C>& stage, Next next) {
    static_assert(kBlocks == 1);
    constexpr int kBatchSteps = 2;
    unrolled<kCells>([&](auto cell) {
      const auto decoder = stage.decoder(0, cell);
      float products[kWidth / 2];
#pragma unroll
      for (int first = 0; first < codec::kAtomSteps; first += kBatchSteps) {
        ptx::Fragment batch[kBatchSteps];
        decode_steps(decoder, first, batch);
        issue_steps<C, kWidth>(batch, first, stage.tokens(0), products);
      }
      if (cell + 1 == kCells) next().fence();
      ptx::wgmma_wait<0>();
      ptx::pin<kWidth / 2>(products);
      Promotion<kWidth>(stage, 0).add(products, totals[cell]);
    });
  }
};

}  // namespace moesaic::hopper
