#pragma once

#include "hopper/loops/stage_view.cuh"

namespace moesaic::hopper {

template <class Decoder, int kSteps>
__device__ __forceinline__ void decode_steps(const Decoder& decoder, int first, ptx::Fragment (&batch)[kSteps]) {
#pragma unroll
  for (int i = 0; i < kSteps; ++i) decoder.decode(first + i, batch[i].registers);
#pragma unroll
  for (ptx::Fragment& fragment : batch) ptx::pin(fragment);
}

/// An FP8 atom's sums start from zero.
template <class C, int kWidth, int kSteps>
__device__ __forceinline__ void issue_steps(const ptx::Fragment (&batch)[kSteps], int first, ptx::Matrix tokens,
                                            float* sums) {
  ptx::wgmma_fence();
#pragma unroll
  for (int i = 0; i < kSteps; ++i) {
    ptx::Wgmma<kWidth>::template run<C::Codec::kOperand>(sums, batch[i], tokens.plus((first + i) * codec::kStepBytes),
                                                         !C::kFp8 || first + i > 0);
  }
  ptx::wgmma_commit();
}

/// Weights are decoded into registers. A batch is one atom of one cell, and each is decoded while the tensor cores work
/// on the one before, across stages too.
template <class C, int kWidth, int kCells>
struct DecodedLoop {
  Accumulators<C>& totals;
  ptx::Fragment batches[2][codec::kAtomSteps];

  __device__ __forceinline__ void start(const StageView<C>& stage) { decode_steps(stage.decoder(0, 0), 0, batches[0]); }

  template <int kBlocks, class Next>
  __device__ __forceinline__ void step(const StageView<C>& stage, Next next) {
    constexpr int kBatches = kBlocks * C::kBlockAtoms * kCells;
    if constexpr (!C::kFp8) pin_totals();
    unrolled<kBatches>([&](auto index) {
      constexpr int kAtom = index / kCells;
      float products[C::kFp8 ? kWidth / 2 : 1];
      float* const total = totals[index % kCells];
      issue_steps<C, kWidth>(batches[index % 2], 0, stage.tokens(kAtom), C::kFp8 ? products : total);
      if constexpr (C::kFp8) __syncwarp();  // or loads move in between the wgmmas, which then wait for them
      constexpr bool kLast = index + 1 == kBatches;
      const StageView<C> after = kLast ? next() : stage;
      const auto decoder = after.decoder(kLast ? 0 : (index + 1) / kCells, (index + 1) % kCells);
      // A step must end with the first buffer full. After an odd number of batches, that one is still being read.
      constexpr bool kOverlaps = !kLast || kBatches % 2 == 0;
      if constexpr (kOverlaps) {
        if (!C::kFp8 && index > 0) ptx::wgmma_wait<1>();
        decode_steps(decoder, 0, batches[(index + 1) % 2]);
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
      if constexpr (!kOverlaps) decode_steps(decoder, 0, batches[0]);
    });
  }

 private:
  __device__ __forceinline__ void pin_totals() {
#pragma unroll
    for (int cell = 0; cell < kCells; ++cell) ptx::pin<kWidth / 2>(totals[cell]);
  }
};

}  // namespace moesaic::hopper
