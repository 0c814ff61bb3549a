#pragma once

#include <array>
#include <utility>

#include "hopper/block_state.cuh"
#include "hopper/ptx/mma.cuh"
#include "hopper/ptx/wgmma.cuh"
#include "hopper/thread_part.cuh"

/// The main loop: one warpgroup multiplies one panel by one tile, in ascending order of inputs at every width.
namespace moesaic::hopper {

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
      if constexpr (!C::kByWarp) ptx::fence_shared_proxy_if(gathered);
      if (C::kStageBlocks == 1 || blocks >= C::kStageBlocks) {
        multiply<C::kStageBlocks>(ring, 0);
      } else {
#pragma unroll 1
        for (int block = 0; block < blocks; ++block) multiply<1>(ring, block);
      }
      ring.release<C>(p_);
    }
  }

 private:
  using Codec = typename C::Codec;
  using Wgmma = ptx::Wgmma<kWidth>;
  static constexpr int kCount = kWidth / 2;
  static constexpr int kSteps = codec::kAtomSteps;

  [[nodiscard]] __device__ const std::byte* weights(const RingCursor& ring, int block) const {
    return ring.weights(p_) + (consumer_ * C::kStageBlocks + block) * p_.layout.block_bytes;
  }

  [[nodiscard]] __device__ ptx::Matrix tokens(const RingCursor& ring, int atom) const {
    return stage(ring).plus(p_.shared.stage_tokens + atom * p_.shared.atom_bytes);
  }

  [[nodiscard]] __device__ ptx::Matrix dense_weights(const RingCursor& ring, int block) const {
    return stage(ring).plus((consumer_ * C::kStageBlocks + block) * Codec::kDataBytes);
  }

  [[nodiscard]] __device__ ptx::Matrix stage(const RingCursor& ring) const {
    return ring_start_.plus_multiple(ring.stage, p_.shared.stage_bytes);
  }

  [[nodiscard]] __device__ auto decoder(const RingCursor& ring, int first_block, int atom, int cell) const {
    return typename Codec::Decoder{weights(ring, first_block + atom / C::kBlockAtoms), atom % C::kBlockAtoms, cell,
                                   p_.layout.options, shared_at<uint2>(p_.shared.table)};
  }

  /// Drains before it returns: ptxas serialises every wgmma of a kernel with several widths if one crosses a loop edge.
  template <int kBlocks>
  __device__ __forceinline__ void multiply(const RingCursor& ring, int first_block) {
    if constexpr (C::kByWarp) {
      unrolled<kBlocks * C::kBlockAtoms>([&](int atom) { multiply_by_warp(ring, first_block, atom); });
    } else if constexpr (C::kTransposed) {
#pragma unroll
      for (int first_token = 0; first_token < kWidth; first_token += 64) multiply_transposed(ring, first_token);
    } else if constexpr (C::kFp8) {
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

  __device__ __forceinline__ void multiply_by_warp(const RingCursor& ring, int first_block, int atom) {
    const std::array decoders{decoder(ring, first_block, atom, 0), decoder(ring, first_block, atom, 1)};
    const int lane = ptx::lane();
    const std::byte* row = ring.tokens(p_).atom(first_block * C::kBlockAtoms + atom) + lane % 8 * codec::kAtomBytes;
    ptx::Fragment two_steps[kWidth / 8];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; step % 2 == 0 && i < kWidth / 8; ++i) {
        two_steps[i] =
            ptx::load_matrices(row + 8 * i * codec::kAtomBytes + 16 * codec::swizzled(lane, 2 * step + lane / 8));
      }
#pragma unroll
      for (int cell = 0; cell < 2; ++cell) {
        ptx::Fragment a;
        decoders[cell].decode(cell, step, a.registers);
#pragma unroll
        for (int i = 0; i < kWidth / 8; ++i) {
          ptx::multiply_add<Codec::kOperand>(totals_[cell] + 4 * i, a, two_steps[i].registers + step % 2 * 2);
        }
      }
    }
  }

  /// 64 tokens times both cells.
  __device__ __forceinline__ void multiply_transposed(const RingCursor& ring, int first_token) {
    float products[codec::kPanelRows / 2];
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      ptx::Wgmma<codec::kPanelRows>::run<Codec::kOperand>(
          products, tokens(ring, 0).plus(first_token * codec::kAtomBytes + step * codec::kStepBytes),
          dense_weights(ring, 0).plus(step * codec::kStepBytes), step > 0);
    }
    ptx::wgmma_commit();
    const float* scales = ring.token_scales<C>(p_, 0) + first_token + ThreadPart<C>::first_token();
    float factors[4];  // [cell][token]
#pragma unroll
    for (int i = 0; i < 4; ++i) factors[i] = scales[i % 2 * 8] * weight_scale(ring, 0, i / 2);
    ptx::pin<4>(factors);
    ptx::wgmma_wait<0>();
    ptx::pin<64>(products);
#pragma unroll
    for (int i = 0; i < 64; ++i) {
      const int cell = i / 32;
      const int second_token = i / 2 % 2;
      float& total = totals_[cell][first_token / 2 + 16 * second_token + i % 32 / 4 * 2 + i % 2];
      total = fmaf(products[i], factors[2 * cell + second_token], total);
    }
  }

  /// Multiplies kCells cells of kBlocks blocks into `sums`, which start from zero for FP8, and waits for the result.
  template <int kBlocks, int kCells, class Sums>
  __device__ __forceinline__ void issue(const RingCursor& ring, int first_block, int first_cell, Sums& sums) {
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
        Wgmma::template run<Codec::kOperand>(sums[i % kCells], dense_weights(ring, block).plus(offset),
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
    // Each batch costs a fence and a wait, so batches are as long as registers allow.
    constexpr int kBatchCells = kWidth == 8 ? kCells : 1;
    constexpr int kBatchSteps = kWidth > 96 ? 2 : kSteps;
    constexpr int kParts = kBlocks * C::kBlockAtoms * kCells / kBatchCells;
    const auto load = [&](int part) {
      const int atom = part * kBatchCells / kCells;
      const auto of_cell = [&](int cell) { return decoder(ring, first_block, atom, first_cell + cell); };
      if constexpr (kBatchCells == 2) {
        return std::array{of_cell(0), of_cell(1)};
      } else {
        return std::array{of_cell(part % kCells)};
      }
    };
    auto next = load(0);
    unrolled<kParts>([&](auto part) {
      const auto decoders = next;
      if (part + 1 < kParts) next = load(part + 1);
      constexpr int kCell = part * kBatchCells % kCells;
      const ptx::Matrix b = tokens(ring, first_block * C::kBlockAtoms + part * kBatchCells / kCells);
#pragma unroll
      for (int first = 0; first < kSteps; first += kBatchSteps) {
        if (part * kSteps + first >= 2 * kBatchSteps) ptx::wgmma_wait<1>();
        ptx::Fragment a[kBatchSteps * kBatchCells];
#pragma unroll
        for (int i = 0; i < kBatchSteps * kBatchCells; ++i) {
          const int cell = i % kBatchCells;
          decoders[cell].decode(first_cell + kCell + cell, first + i / kBatchCells, a[i].registers);
        }
#pragma unroll
        for (ptx::Fragment& fragment : a) ptx::pin(fragment);
        ptx::wgmma_fence();
#pragma unroll
        for (int i = 0; i < kBatchSteps * kBatchCells; ++i) {
          const int step = first + i / kBatchCells;
          Wgmma::template run<Codec::kOperand>(sums[kCell + i % kBatchCells], a[i], b.plus(step * codec::kStepBytes),
                                               !C::kFp8 || step > 0);
        }
        ptx::wgmma_commit();
      }
    });
  }

  [[nodiscard]] __device__ float weight_scale(const RingCursor& ring, int block, int cell) const {
    const float4& scales = control().block_scales[ring.stage][consumer_ + block];
    return Codec::kBlockScales ? (cell == 0 ? scales.x : scales.y) : 1.0F;
  }

  __device__ __forceinline__ void promote(const RingCursor& ring, int block, int cell, const float* products) {
    const float2* scales = reinterpret_cast<const float2*>(ring.token_scales<C>(p_, block)) + threadIdx.x % 4;
    const float of_weights = weight_scale(ring, block, cell);
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const float2 pair = scales[i];
      const float factors[2] = {pair.x * of_weights, pair.y * of_weights};
#pragma unroll
      for (int j = i; j < i + 4; ++j) totals_[cell][j] = fmaf(products[j], factors[j % 2], totals_[cell][j]);
    }
  }

  const Parameters& p_;
  const int consumer_;
  Accumulators<C>& totals_;
  const ptx::Matrix ring_start_{shared_at(kControlBytes)};
};

/// Runs the loop of the narrowest width that holds `rows`.
template <class C, int kWidth = C::kGeometry.width_step>
__device__ __forceinline__ void multiply(const Parameters& p, const Task& task, int consumer, RingCursor& ring,
                                         Accumulators<C>& totals) {
  if constexpr (kWidth < C::kMaxWidth) {
    if (task.tile.rows > kWidth)
      return multiply<C, C::kGeometry.width_for(kWidth + 1)>(p, task, consumer, ring, totals);
  }
  const bool gathered = task.gemm() == kFirstGemm && (C::kWide ? !p.permuted : !C::kFp8 || p.x_scales != nullptr);
  Multiplier<C, kWidth>(p, consumer, totals).run(ring, p.layout.gemms[task.gemm()].blocks, gathered);
}

}  // namespace moesaic::hopper
