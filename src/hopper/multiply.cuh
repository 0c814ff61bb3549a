#pragma once

#include <utility>

#include "hopper/block_state.cuh"
#include "hopper/ptx/wgmma.cuh"

/// The main loop: one warpgroup multiplies one panel by one tile, in ascending order of inputs at every width.
namespace moesaic::hopper {

/// [cell][4 · (token / 8) + 2 · half + token % 2], for the tokens whose (token / 2) % 4 is the thread's lane in its
/// quad.
template <class C>
using Accumulators = float[2][C::kMaxWidth / 2];

/// `#pragma unroll` gives up on long bodies, and the accumulators would then go to local memory.
template <int kCount, class Body>
__device__ __forceinline__ void unrolled(Body&& body) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    (body(std::integral_constant<int, kIndex>{}), ...);
  }(std::make_integer_sequence<int, kCount>{});
}

template <class C, int kWidth>
class Multiplier {
 public:
  __device__ Multiplier(const Parameters& p, int consumer, Accumulators<C>& totals)
      : p_(p), consumer_(consumer), totals_(totals) {}

  /// `gathered` tokens were written by asynchronous copies, whose author could not fence them.
  __device__ __forceinline__ void run(RingCursor& ring, int blocks, bool gathered) {
#pragma unroll 1
    for (; blocks > 0; blocks -= C::kStageBlocks, ring.advance(p_)) {
      ring.wait_until_full();
      if (gathered) ptx::fence_shared_proxy();
      if (C::kStageBlocks == 1 || blocks >= C::kStageBlocks) {
        multiply<C::kStageBlocks>(ring, 0);
      } else {
#pragma unroll 1
        for (int block = 0; block < blocks; ++block) multiply<1>(ring, block);
      }
      ring.release();
    }
  }

 private:
  using Codec = typename C::Codec;
  using Wgmma = ptx::Wgmma<kWidth>;
  static constexpr int kCount = kWidth / 2;
  static constexpr int kSteps = codec::kAtomSteps;

  [[nodiscard]] __device__ const std::byte* weights(const RingCursor& ring, int block) const {
    const int block_bytes = Codec::kInRegisters ? p_.layout.block_bytes : Codec::kDataBytes;
    return ring.weights(p_) + (consumer_ * C::kStageBlocks + block) * block_bytes;
  }

  [[nodiscard]] __device__ ptx::Matrix tokens(const RingCursor& ring, int atom) const {
    return ptx::Matrix(ring.weights(p_) + p_.shared.stage_tokens + atom * p_.shared.atom_bytes);
  }

  /// Drains before it returns: ptxas serialises every wgmma of a kernel with several widths if one crosses a loop edge.
  template <int kBlocks>
  __device__ __forceinline__ void multiply(const RingCursor& ring, int first_block) {
    if constexpr (C::kFp8) {
      // The tensor cores keep few bits of an FP8 sum, so each block's product is scaled and added in FP32.
      constexpr int kCells = C::kWide ? 1 : 2;
#pragma unroll
      for (int i = 0; i < 2 * kBlocks; i += kCells) {
        float products[kCells][kCount];
        issue<1, kCells>(ring, first_block + i / 2, i % 2, products);
#pragma unroll
        for (int cell = 0; cell < kCells; ++cell) promote(ring, first_block + i / 2, i % 2 + cell, products[cell]);
      }
    } else {
      issue<kBlocks, 2>(ring, first_block, 0, totals_);
    }
  }

  /// Multiplies kCells cells of kBlocks blocks into `sums`, which start from zero for FP8, and waits for the result.
  template <int kBlocks, int kCells, class Sums>
  __device__ __forceinline__ void issue(const RingCursor& ring, int first_block, int first_cell, Sums& sums) const {
    const auto pin = [&] {
#pragma unroll
      for (int cell = 0; cell < kCells; ++cell) ptx::pin<kCount>(sums[cell]);
    };
    if constexpr (!C::kFp8) pin();
    if constexpr (Codec::kInRegisters) {
      issue_decoded<kBlocks, kCells>(ring, first_block, first_cell, sums);
    } else {
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < kBlocks * kSteps * kCells; ++i) {
        const int block = first_block + i / kCells / kSteps;
        const int step = i / kCells % kSteps;
        const int offset = (first_cell + i % kCells) * codec::kCellRows * codec::kAtomBytes + step * codec::kStepBytes;
        Wgmma::template run<Codec::kOperand>(sums[i % kCells], ptx::Matrix(weights(ring, block)).plus(offset),
                                             tokens(ring, block).plus(step * codec::kStepBytes), !C::kFp8 || step > 0);
      }
      ptx::wgmma_commit();
    }
    ptx::wgmma_wait<0>();
    pin();
  }

  /// Decodes one batch of steps while the tensor cores work on the batch before.
  template <int kBlocks, int kCells, class Sums>
  __device__ __forceinline__ void issue_decoded(const RingCursor& ring, int first_block, int first_cell,
                                                Sums& sums) const {
    constexpr int kParts = kBlocks * C::kBlockAtoms * kCells;
    constexpr int kBatch = C::kWide || (Codec::kWideScales && kWidth > 16) ? 2 : kSteps;  // as registers allow
    const auto load = [&](int part) {
      const int atom = part / kCells;
      return typename Codec::Decoder(weights(ring, first_block + atom / C::kBlockAtoms), atom % C::kBlockAtoms,
                                     first_cell + part % kCells, p_.layout.options, shared_at<uint2>(p_.shared.table));
    };
    auto next = load(0);
    unrolled<kParts>([&](auto part) {
      const auto decoder = next;
      if (part + 1 < kParts) next = load(part + 1);
      const ptx::Matrix b = tokens(ring, first_block * C::kBlockAtoms + part / kCells);
#pragma unroll
      for (int first = 0; first < kSteps; first += kBatch) {
        if (part * kSteps + first >= 2 * kBatch) ptx::wgmma_wait<1>();
        ptx::Fragment a[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) decoder.decode(first_cell + part % kCells, first + i, a[i].registers);
#pragma unroll
        for (ptx::Fragment& fragment : a) ptx::pin(fragment);
        ptx::wgmma_fence();
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          Wgmma::template run<Codec::kOperand>(sums[part % kCells], a[i], b.plus((first + i) * codec::kStepBytes),
                                               !C::kFp8 || first + i > 0);
        }
        ptx::wgmma_commit();
      }
    });
  }

  __device__ __forceinline__ void promote(const RingCursor& ring, int block, int cell, const float* products) {
    const float2* scales = reinterpret_cast<const float2*>(ring.token_scales<C>(p_, block)) + threadIdx.x % 4;
    const float4& block_scales = control().block_scales[ring.stage][consumer_ + block];
    const float weight_scale = Codec::kBlockScales ? (cell == 0 ? block_scales.x : block_scales.y) : 1.0F;
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const float2 pair = scales[i];
      const float factors[2] = {pair.x * weight_scale, pair.y * weight_scale};
#pragma unroll
      for (int j = i; j < i + 4; ++j) totals_[cell][j] = fmaf(products[j], factors[j % 2], totals_[cell][j]);
    }
  }

  const Parameters& p_;
  const int consumer_;
  Accumulators<C>& totals_;
};

/// Runs the loop of the narrowest width that holds `rows`.
template <class C, int kWidth = C::kGeometry.width_step>
__device__ __forceinline__ void multiply(const Parameters& p, const Task& task, int consumer, RingCursor& ring,
                                         Accumulators<C>& totals) {
  if constexpr (kWidth < C::kMaxWidth) {
    if (task.tile.rows > kWidth)
      return multiply<C, C::kGeometry.width_for(kWidth + 1)>(p, task, consumer, ring, totals);
  }
  bool gathered = task.gemm() == kFirstGemm && (!C::kFp8 || p.x_scales != nullptr);
  Multiplier<C, kWidth>(p, consumer, totals).run(ring, p.layout.gemms[task.gemm()].blocks, gathered);
}

}  // namespace moesaic::hopper
