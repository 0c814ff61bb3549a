#pragma once

#include "hopper/loops/stage_view.cuh"

namespace moesaic::hopper {

/// Both operands come from shared memory as they are.
template <class C, int kWidth, int kCells>
struct DenseLoop {
  Accumulators<C>& totals;

  __device__ void start(const StageView<C>& /*stage*/) {}

  template <int kBlocks, class Next>
  __device__ __forceinline__ void step(const StageView<C>& stage, Next next) {
    float products[kBlocks][kCells][C::kFp8 ? kWidth / 2 : 1];
    const auto sums = [&](int block, int cell) -> float* { return C::kFp8 ? products[block][cell] : totals[cell]; };
    const auto pin = [&] {
#pragma unroll
      for (int i = 0; i < kBlocks * kCells; ++i) ptx::pin<kWidth / 2>(sums(i / kCells, i % kCells));
    };
    if constexpr (!C::kFp8) pin();
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kBlocks * codec::kAtomSteps * kCells; ++i) {
      const int block = i / kCells / codec::kAtomSteps;
      const int offset = i / kCells % codec::kAtomSteps * codec::kStepBytes;
      ptx::Wgmma<kWidth>::template run<C::Codec::kOperand>(sums(block, i % kCells),
                                                           stage.dense_weights(block, i % kCells).plus(offset),
                                                           stage.tokens(block).plus(offset), !C::kFp8 || offset > 0);
    }
    ptx::wgmma_commit();
    next().fence();
    ptx::wgmma_wait<0>();
    pin();
    if constexpr (C::kFp8) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const Promotion<kWidth> promotion(stage, block);
#pragma unroll
        for (int cell = 0; cell < kCells; ++cell) promotion.add(products[block][cell], totals[cell]);
      }
    }
  }
};

}  // namespace moesaic::hopper
