#pragma once

#include "hopper/loops/by_warp.cuh"
#include "hopper/loops/decoded.cuh"
#include "hopper/loops/decoded_in_turn.cuh"
#include "hopper/loops/dense.cuh"
#include "hopper/loops/transposed.cuh"

/// One warpgroup multiplies its part of a panel by one tile, in ascending order of inputs with every loop and width.
namespace moesaic::hopper {

template <class C, int kWidth, int kCells>
__device__ __forceinline__ auto loop_for(Accumulators<C>& totals) {
  if constexpr (C::kTransposed) {
    return TransposedLoop<C, kWidth, kCells>{totals};
  } else if constexpr (!C::Codec::kInRegisters) {
    return DenseLoop<C, kWidth, kCells>{totals};
  } else if constexpr (C::kByWarp) {
    return WarpLoop<C, kWidth, kCells>{totals};
  } else if constexpr (C::kFp8 && kWidth > 64) {
    return DecodedInTurnLoop<C, kWidth, kCells>{totals};
  } else {
    return DecodedLoop<C, kWidth, kCells>{totals};
  }
}

template <class C>
class Multiplier {
 public:
  __device__ Multiplier(const Parameters& p, const Task& task, int consumer, PanelPart part)
      : p_(p), task_(task), consumer_(consumer), part_(part) {}

  /// Runs the loop of the narrowest width that holds the tile. A lone cell's sums are left in the places of both.
  template <int kWidth = C::kGeometry.width_step>
  __device__ __forceinline__ void run(RingCursor& ring, Accumulators<C>& totals) const {
    if constexpr (kWidth < C::kMaxWidth) {
      if (task_.tile.rows > kWidth) return run<kWidth + C::kGeometry.width_step>(ring, totals);
    }
    if constexpr (!C::kWide) {
      if (!part_.is_whole()) {
        walk(loop_for<C, kWidth, 1>(totals), ring, part_.cell);
#pragma unroll
        for (int i = 0; i < kWidth / 2; ++i) totals[1][i] = totals[0][i];
        return;
      }
    }
    walk(loop_for<C, kWidth, 2>(totals), ring, 0);
  }

 private:
  [[nodiscard]] __device__ bool is_gathered() const {
    if (task_.gemm() != kFirstGemm) return false;
    return C::kWide ? !p_.permuted : !C::kFp8 || p_.x_scales != nullptr;
  }

  /// The last step is given its own stage as the next, which spares the loops a branch.
  template <class Loop>
  __device__ __forceinline__ void walk(Loop&& loop, RingCursor& ring, int first_cell) const {
    const bool gathered = is_gathered();
    const auto view = [&](RingCursor at, int block, bool unfenced = false) {
      return StageView<C>{p_, at, consumer_, block, first_cell, unfenced};
    };
    const auto wait_for = [&](RingCursor at) {
      at.wait_until_full<C>();
      return view(at, 0, gathered);
    };
    int blocks = p_.layout.gemms[task_.gemm()].blocks;
    const StageView<C> first = wait_for(ring);
    if constexpr (!C::kByWarp) first.fence();
    loop.start(first);
    if (C::kStageBlocks == 1 || blocks >= C::kStageBlocks) {
#pragma unroll 1
      do {
        blocks -= C::kStageBlocks;
        RingCursor after = ring;
        after.advance(p_);
        loop.template step<C::kStageBlocks>(view(ring, 0), [&] { return wait_for(blocks > 0 ? after : ring); });
        ring.release();
        ring = after;
      } while (blocks >= C::kStageBlocks);
    }
    if constexpr (C::kStageBlocks > 1) {
      if (blocks == 0) return;
#pragma unroll 1
      for (int block = 0; block < blocks; ++block) {
        loop.template step<1>(view(ring, block), [&] { return view(ring, min(block + 1, blocks - 1)); });
      }
      ring.release();
      ring.advance(p_);
    }
  }

  const Parameters& p_;
  const Task& task_;
  const int consumer_;
  const PanelPart part_;
};

}  // namespace moesaic::hopper
