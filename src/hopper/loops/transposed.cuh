#pragma once

#include "hopper/loops/stage_view.cuh"

namespace moesaic::hopper {

/// FP8 with tokens as the A operand, 64 at a time, and both cells as the B operand. It scales as Promotion does.
template <class C, int kWidth, int kCells>
struct TransposedLoop {
  static constexpr int kPartTokens = 64;
  static constexpr int kParts = kWidth / kPartTokens;
  static constexpr int kProducts = codec::kPanelRows / 2;

  Accumulators<C>& totals;
  float token_scales[2 * kParts];
  float2 weight_scales;

  __device__ __forceinline__ void start(const StageView<C>& stage) {
    const float* scales = stage.token_scales(0) + ThreadPart<C>::first_token();
#pragma unroll
    for (int i = 0; i < 2 * kParts; ++i) token_scales[i] = scales[i / 2 * kPartTokens + i % 2 * 8];
    weight_scales = stage.weight_scales(0);
  }

  template <int kBlocks, class Next>
  __device__ __forceinline__ void step(const StageView<C>& stage, Next next) {
    static_assert(kBlocks == 1 && kCells == 2);
    unrolled<kParts>([&](auto part) {
      float products[kProducts];
      ptx::wgmma_fence();
#pragma unroll
      for (int offset = 0; offset < codec::kAtomBytes; offset += codec::kStepBytes) {
        ptx::Wgmma<codec::kPanelRows>::run<C::Codec::kOperand>(
            products, stage.tokens(0).plus(part * kPartTokens * codec::kAtomBytes + offset),
            stage.dense_weights(0, 0).plus(offset), offset > 0);
      }
      ptx::wgmma_commit();
      float factors[4];  // [half][token]
#pragma unroll
      for (int i = 0; i < 4; ++i)
        factors[i] = token_scales[2 * part + i % 2] * (i < 2 ? weight_scales.x : weight_scales.y);
      if (part + 1 == kParts) {
        const StageView<C> after = next();
        after.fence();
        start(after);
      }
      ptx::wgmma_wait<0>();
      ptx::pin<kProducts>(products);
#pragma unroll
      for (int i = 0; i < kProducts; ++i) {
        const int second_token = i / 2 % 2;
        float& total = totals[i / 32][32 * part + 16 * second_token + i % 32 / 4 * 2 + i % 2];
        total = fmaf(products[i], factors[i / 4 % 2 * 2 + second_token], total);
      }
    });
  }
};

}  // namespace moesaic::hopper
