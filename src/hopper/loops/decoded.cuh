#pragma once

#include "hopper/loops/stage_view.cuh"

namespace moesaic::hopper {

/// Weights are decoded into registers. A batch is one atom of one cell, and each is decoded while the tensor cores work
/// on the one before, across stages too.
template <class C, int kWidth, int kCells>
struct DecodedLoop {
  using Batch = ptx::Fragment[codec::kAtomSteps];

  Accumulators<C>& totals;
  Batch batches[2];

  __device__ __forceinline__ void start(const StageView<C>& stage) { decode(stage.decoder(0, 0), batches[0]); }

  template <int kBlocks, class Next>
  __device__ __forceinline__ void step(const StageView<C>& stage, Next next) {
    constexpr int kBatches = kBlocks * C::kBlockAtoms * kCells;
    if constexpr (!C::kFp8) pin_totals();
    unrolled<kBatches>([&](auto index) {
      constexpr int kAtom = index / kCells;
      float products[C::kFp8 ? kWidth / 2 : 1];
      float* const total = totals[index % kCells];
      issue(batches[index % 2], stage.tokens(kAtom), C::kFp8 ? products : total);
      constexpr bool kLast = index + 1 == kBatches;
      const StageView<C> after = kLast ? next() : stage;
      const auto decoder = after.decoder(kLast ? 0 : (index + 1) / kCells, (index + 1) % kCells);
      // A step must end with the first buffer full. After an odd number of batches, that one is still being read.
      constexpr bool kOverlaps = !kLast || kBatches % 2 == 0;
      if constexpr (kOverlaps) {
        if (!C::kFp8 && index > 0) ptx::wgmma_wait<1>();
        decode(decoder, batches[(index + 1) % 2]);
      }
      if constexpr (kLast) after.fence();  // its branch also keeps ptxas from moving the decoding past the wait
      if constexpr (C::kFp8) {
        const Promotion<kWidth> promotion(stage, kAtom);
        ptx::wgmma_wait<0>();
        ptx::pin<kWidth / 2>(products);
        promotion.add(products, total);
      } else if constexpr (kLast) {
        ptx::wgmma_wait<0>();
        pin_totals();
      }
      if constexpr (!kOverlaps) decode(decoder, batches[0]);
    });
  }

 private:
  template <class Decoder>
  static __device__ __forceinline__ void decode(const Decoder& decoder, Batch& batch) {
#pragma unroll
    for (int step = 0; step < codec::kAtomSteps; ++step) decoder.decode(step, batch[step].registers);
#pragma unroll
    for (ptx::Fragment& fragment : batch) ptx::pin(fragment);
  }

  static __device__ __forceinline__ void issue(const Batch& batch, ptx::Matrix tokens, float* sums) {
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < codec::kAtomSteps; ++step) {
      ptx::Wgmma<kWidth>::template run<C::Codec::kOperand>(sums, batch[step], tokens.plus(step * codec::kStepBytes),
                                                           !C::kFp8 || step > 0);
    }
    ptx::wgmma_commit();
    if constexpr (C::kFp8) __syncwarp();  // or loads move in between the wgmmas, which then wait for them
  }

  __device__ __forceinline__ void pin_totals() {
#pragma unroll
    for (int cell = 0; cell < kCells; ++cell) ptx::pin<kWidth / 2>(totals[cell]);
  }
};

}  // namespace moesaic::hopper
