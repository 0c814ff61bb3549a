#pragma once

#include "hopper/block_state.cuh"
#include "ptx/copy.cuh"

namespace moesaic::hopper {

/// Brings a task's weights into the ring. One thread does it all: a bulk copy is issued for a warp, not for a lane.
template <class C>
class WeightStream {
 public:
  __device__ WeightStream(const Parameters& p, const Task& task, RingCursor& ring) : p_(p), task_(task), ring_(ring) {}

  __device__ __forceinline__ void run() const {
    const MatrixLayout matrix = p_.layout.gemms[task_.gemm()];
#pragma unroll 1
    for (int row_tile = task_.range.begin; row_tile < task_.range.end; ++row_tile) {
      const PanelPart part = PanelPart::of<C>(p_, task_.gemm(), row_tile, 0);
      const int panels = min(C::kConsumers, matrix.panels - part.panel);
      const int bytes = p_.layout.block_bytes - (part.is_whole() ? 0 : kCellBytes) + kScaleBytes;
      const auto first = static_cast<std::size_t>(part.panel) * matrix.blocks;
      const std::byte* data = task_.slot + matrix.data + first * p_.layout.block_bytes;
      const std::byte* scales = task_.slot + matrix.block_scales + first * kScaleBytes;
#pragma unroll 1
      for (int left = matrix.blocks; left > 0; left -= C::kStageBlocks, ring_.advance(p_)) {
        const int blocks = C::kStageBlocks == 1 ? 1 : min(C::kStageBlocks, left);
        if constexpr (!C::kWide) ring_.wait_for_earlier_weights(p_);
        ring_.wait_until_empty();
        if (is_paired<C>(p_)) ring_.wait_until_other_is_empty();
        // A bulk copy is not otherwise ordered after the consumers' ordinary loads.
        if constexpr (C::Codec::kInRegisters || C::Codec::kBlockScales)
          ptx::fence_shared_proxy_if(ring_.has_lapped && !is_paired<C>(p_));
        ring_.weights_landed().arrive_expecting(panels * blocks * bytes);
#pragma unroll
        for (int i = 0; i < C::kConsumers; ++i) {
          if (i > 0 && i >= panels) break;
          copy(i, data + i * matrix.blocks * p_.layout.block_bytes, blocks, part);
          if constexpr (kScaleBytes > 0) {
            ptx::copy_bulk(&control().block_scales[ring_.stage][i], scales + i * matrix.blocks * kScaleBytes,
                           blocks * kScaleBytes, ring_.weights_landed(), ptx::cache_policy(false));
          }
        }
        data += C::kStageBlocks * p_.layout.block_bytes;
        scales += C::kStageBlocks * kScaleBytes;
      }
    }
  }

 private:
  static constexpr int kCellBytes = C::Codec::kDataBytes / 2;
  static constexpr int kScaleBytes = C::Codec::kBlockScales ? kBlockScaleBytes : 0;

  /// In a pair, block i fetches consumer i's panel for both.
  __device__ __forceinline__ void copy(int consumer, const std::byte* source, int blocks, PanelPart part) const {
    const int block_bytes = p_.layout.block_bytes;
    std::byte* const target = ring_.weights(p_) + consumer * C::kStageBlocks * block_bytes;
    const auto copy_range = [&](int begin, int end) {
      ptx::copy_bulk(target + begin, source + begin, end - begin, ring_.weights_landed(), policy_);
    };
    if (is_paired<C>(p_)) {
      if (consumer != ptx::cluster_rank()) return;
      ptx::copy_bulk_to_both(target, source, blocks * block_bytes, ring_.weights_landed(), policy_);
    } else if (part.is_whole()) {
      copy_range(0, blocks * block_bytes);
    } else {
      // Everything between the other cell's bytes in one block and the next.
      const int other = (1 - part.cell) * kCellBytes;
#pragma unroll
      for (int i = 0; i <= C::kStageBlocks; ++i) {
        const int begin = i == 0 ? 0 : (i - 1) * block_bytes + other + kCellBytes;
        const int end = min(i * block_bytes + other, blocks * block_bytes);
        if (begin < end) copy_range(begin, end);
      }
    }
  }

  const Parameters& p_;
  const Task& task_;
  RingCursor& ring_;
  const std::uint64_t policy_ = ptx::cache_policy(task_.tile.alone != 0);
};

}  // namespace moesaic::hopper
