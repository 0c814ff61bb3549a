#pragma once

#include "hopper/delivery.cuh"
#include "ptx/copy.cuh"

/// Loader warps take turns to bring a stage's tokens: rows of x gathered for the first GEMM, h for the second.
namespace moesaic::hopper {

template <class C>
class Loader {
 public:
  __device__ Loader(const Parameters& p, int index)
      // A warp can tell only neighbouring phases of a barrier apart, so it must not skip a whole lap of the ring.
      : p_(p), index_(index), turns_(min(C::kLoaders, p.shared.stages)) {}

  __device__ void run() {
    if (is_delivered<C>(p_)) {
      peer::wait_for_rows_sent(p_.choices.inbox.link, control().call);
      if (index_ == 0) control().rows_landed.arrive_as_warp();
    }
    for (QueueCursor queue;; queue.advance()) {
      const Task task = queue.wait();
      const TaskKind kind = task.range.kind;
      if (kind == TaskKind::stop) return ptx::wait_for_async_copies();
      if (kind == TaskKind::second_gemm) wait_for_inputs(task);
      if (index_ == 0 && kind == TaskKind::combine && is_delivered<C>(p_)) {
        unblock_sum<C>(p_, task, queue.slot());
      } else if (index_ == 0) {
        queue.slot().unblocked.arrive_as_warp();
      }
      if (kind != TaskKind::combine) load(task);
      queue.slot().free.arrive_as_warp();
    }
  }

 private:
  static constexpr int kTokenRegisters = ceil_div(C::kMaxWidth, 32);
  static constexpr bool kQuantizes = C::kFp8 && !C::kWide;

  __device__ void load(const Task& task) {
    if (task.gemm() == kFirstGemm && !(C::kWide && p_.permuted)) {
      gather_x(task);
    } else if constexpr (kQuantizes) {
      quantize_h(task);
    } else {
      copy_rows(task, p_.operands[task.gemm()]);
    }
  }

  /// Also waits until an earlier slab's sum has read the part of Y that this task overwrites.
  __device__ void wait_for_inputs(const Task& task) const {
    int& written = task.progress->first_gemm[task.range.tile];
    if (!C::kWide && is_delivered<C>(p_)) {
      wait_for_count_or_failure(p_.choices.inbox.link, written, p_.tasks.first_tasks);
    } else {
      ptx::wait_for_count(&written, p_.team * p_.tasks.first_tasks);
    }
    const int replaced = task.range.slab - p_.tasks.kept_slabs.value;
    if (replaced >= 0) ptx::wait_for_count(&task.progress->combine[replaced], p_.team * p_.tasks.combine_tasks);
    if constexpr (!kQuantizes) ptx::fence_global_proxy();
  }

  /// Calls `load(first_block, blocks)` for each of the task's stages that is this warp's.
  template <class Load>
  __device__ void for_own_stages(const Task& task, Load load) {
    const int blocks = p_.layout.gemms[task.gemm()].blocks;
    for (int row_tiles = task.range.end - task.range.begin; row_tiles > 0; --row_tiles) {
      for (int block = 0; block < blocks; block += C::kStageBlocks, ring_.advance(p_)) {
        if (turn_ == index_) {
          ring_.wait_until_empty();
          load(block, min(C::kStageBlocks, blocks - block));
        }
        if (++turn_ == turns_) turn_ = 0;
      }
    }
  }

  __device__ void gather_x(const Task& task) {
    const int rows = task.tile.rows;
    const int* entries = plan_of<C>(p_).entries + task.tile.first_entry;
    const int lane = ptx::not_hoisted(ptx::lane());
    int tokens[kTokenRegisters];
#pragma unroll
    for (int i = 0; i < kTokenRegisters; ++i) tokens[i] = entries[min(32 * i + lane, rows - 1)];
#pragma unroll
    for (int& token : tokens) token = token / p_.choices.per_token;

    if (kQuantizes && p_.x_scales == nullptr) {
      const auto source = [&](int row, int piece) {
        return reinterpret_cast<const uint4*>(p_.x.row(__shfl_sync(ptx::kWholeWarp, tokens[0], row))) + piece;
      };
      quantize_stages(task, source, p_.x_row_bytes / 16, p_.x_fp16);
      return;
    }
    for_own_stages(task, [&](int first_block, int blocks) {
      for (int atom = 0; atom < blocks * C::kBlockAtoms; ++atom) {
        gather_atom(tokens, rows, first_block * C::kBlockAtoms + atom, ring_.tokens(p_).atom(atom));
      }
      for (int block = 0; C::kFp8 && block < blocks; ++block) {
        gather_scales(tokens, rows, first_block + block, ring_.token_scales<C>(p_, block));
      }
      ring_.tokens_landed<C>().arrive_after_copies();
    });
  }

  /// Rows past the tile's last may hold anything: a column of the product depends on no other, and is not stored.
  __device__ void gather_atom(const int (&tokens)[kTokenRegisters], int rows, int atom, std::byte* target) const {
    const int lane = ptx::not_hoisted(ptx::lane());
    const int piece = lane & 7;
    const int first_row = lane >> 3;
    const int column = atom * codec::kAtomBytes + piece * 16;
    const bool present = column < p_.x_row_bytes;
    const std::byte* source = p_.x.data + (present ? column : 0);
    const auto stride = static_cast<std::uint32_t>(p_.x.stride);
    target += first_row * codec::kAtomBytes;
#pragma unroll
    for (int base = 0; base < C::kMaxWidth; base += 4) {
      if (base % (C::kWide ? 16 : 8) == 0 && base >= rows) break;
      const std::uint32_t token = __shfl_sync(ptx::kWholeWarp, tokens[base / 32], base % 32 + first_row);
      ptx::copy_async_16(target + base * codec::kAtomBytes + codec::swizzled(base % 8 + first_row, piece) * 16,
                         source + std::uint64_t{token} * stride, present);
    }
  }

  __device__ void gather_scales(const int (&tokens)[kTokenRegisters], int rows, int block, float* target) const {
#pragma unroll
    for (int i = 0, row = ptx::not_hoisted(ptx::lane()); i < kTokenRegisters; ++i, row += 32) {
      if (row < rows) ptx::copy_async_4(target + row, p_.x_scales + (tokens[i] * p_.x_scale_stride + block));
    }
  }

  __device__ void copy_rows(const Task& task, const Operand& source) {
    const int lane = ptx::lane();
    const int first_row = task.tile.first_row;
    const int atom_bytes = task.tile.rows * codec::kAtomBytes;
    const int scale_bytes = C::kFp8 ? round_up(task.tile.rows, 4) * 4 : 0;
    const std::uint64_t policy = ptx::cache_policy(false);
    for_own_stages(task, [&](int first_block, int blocks) {
      if constexpr (C::kFp8) ptx::fence_shared_proxy();  // the consumers read scales with ordinary loads
      if (lane < blocks * C::kBlockAtoms && atom_bytes > 0) {
        const int atom = first_block * C::kBlockAtoms + lane;
        ring_.tokens_landed<C>().arrive_expecting(atom_bytes + scale_bytes);
        ptx::copy_bulk(ring_.tokens(p_).atom(lane), source.rows.atom(atom) + first_row * codec::kAtomBytes, atom_bytes,
                       ring_.tokens_landed<C>(), policy);
        if constexpr (C::kFp8) {
          ptx::copy_bulk(ring_.token_scales<C>(p_, lane), &source.scale(first_row, atom), scale_bytes,
                         ring_.tokens_landed<C>(), policy);
        }
      } else {
        ring_.tokens_landed<C>().arrive();
      }
      __syncwarp();
    });
  }

  __device__ void quantize_h(const Task& task) {
    const auto source = [&](int row, int piece) { return p_.h().rows.piece(task.tile.first_row + row, piece); };
    quantize_stages(task, source, p_.layout.gemms[kFirstGemm].panels * (p_.layout.gated ? 8 : 16), false);
  }

  /// With few tokens, quantising them again for each panel costs less than waiting for a pass that does it once.
  /// `source(row, piece)` locates 16-bit values, of which a row has `pieces`.
  template <class Source>
  __device__ void quantize_stages(const Task& task, Source source, int pieces, bool fp16) {
    constexpr int kPassRows = 32 / kGroupLanes / C::kStageBlocks;
    constexpr int kPasses = 4;  // in flight together
    const ScaleRule rule = p_.scale_rule(task.gemm());
    const int rows = task.tile.rows;
    const int part = ptx::lane() % kGroupLanes;
    const int block = ptx::lane() / kGroupLanes % C::kStageBlocks;
    for_own_stages(task, [&](int first_block, int /*blocks*/) {
      const int piece = 2 * ((first_block + block) * kGroupLanes + part);
      for (int base = 0; base < rows; base += kPasses * kPassRows) {
        const int first_row = base + ptx::lane() / kGroupLanes / C::kStageBlocks;
        Sixteen values[kPasses] = {};
#pragma unroll
        for (int pass = 0; pass < kPasses && base + pass * kPassRows < rows; ++pass) {
          const int row = min(first_row + pass * kPassRows, rows - 1);
          const uint4* low = source(row, piece);
          const uint4* high = source(row, piece + 1);
          if (piece < pieces) values[pass] = {__ldcg(low), __ldcg(high)};
        }
#pragma unroll
        for (int pass = 0; pass < kPasses && base + pass * kPassRows < rows; ++pass) {
          const int row = first_row + pass * kPassRows;
          const Fp8Piece result =
              fp16 ? values[pass].quantize<DType::fp16>(rule) : values[pass].quantize<DType::bf16>(rule);
          *ring_.tokens(p_).piece(row, block * kGroupLanes + part) = result.codes;
          if (part == 0) ring_.token_scales<C>(p_, block)[row] = result.scale;
        }
      }
      ptx::fence_shared_proxy();
      ring_.tokens_landed<C>().arrive();
    });
  }

  const Parameters& p_;
  const int index_;
  const int turns_;
  int turn_ = 0;
  RingCursor ring_;
};

}  // namespace moesaic::hopper
