#pragma once

#include <cstddef>
#include <cstdint>

#include "hopper/kernel.hpp"
#include "hopper/parameters.cuh"
#include "ptx/barrier.cuh"
#include "ptx/cluster.cuh"

/// What the warps of one thread block share, and the barriers through which they hand work to each other.
namespace moesaic::hopper {

template <class CodecType, Variant kVariant>
struct Config {
  using Codec = CodecType;
  static constexpr bool kWide = kVariant == Variant::wide;
  static constexpr bool kMayScatter = kVariant != Variant::narrow;
  static constexpr Geometry kGeometry = Geometry::of(kWide, Codec::kOperand, Codec::kInRegisters, Codec::kDepth);
  static constexpr bool kTransposed = kGeometry.transposed;
  static constexpr bool kByWarp = kGeometry.by_warp;
  static constexpr bool kFp8 = Codec::kOperand == DType::e4m3;
  static constexpr int kConsumers = kGeometry.consumers;
  static constexpr int kConsumerWarps = kGeometry.consumer_warps();
  static constexpr int kLoaders = kGeometry.loaders;
  static constexpr int kThreads = kGeometry.threads();
  static constexpr int kStageBlocks = kGeometry.stage_blocks;
  static constexpr int kMaxWidth = kGeometry.max_width;
  static constexpr int kBlockAtoms = Codec::kDepth * (kFp8 ? 1 : 2) / codec::kAtomBytes;
};

template <class C>
__device__ __forceinline__ bool is_paired(const Parameters& p) {
  return C::kWide && p.team == 2;
}

template <class C>
__device__ __forceinline__ bool polls_y(const Parameters& p) {
  return !C::kMayScatter && p.sum.polled;
}

struct Task {
  Tile tile;
  TaskRange range;
  const std::byte* slot;
  Progress* progress;

  [[nodiscard]] __device__ Gemm gemm() const { return range.kind == TaskKind::first_gemm ? kFirstGemm : kSecondGemm; }
};

/// The weights that one consumer takes of a row tile.
struct PanelPart {
  static constexpr int kBothCells = -1;

  int panel;
  int cell;

  template <class C>
  static __device__ PanelPart of(const Parameters& p, Gemm gemm, int row_tile, int consumer) {
    if (!C::kWide && p.by_cell[gemm]) return {row_tile >> 1, row_tile & 1};
    return {row_tile * C::kConsumers + consumer, kBothCells};
  }

  [[nodiscard]] __device__ bool is_whole() const { return cell == kBothCells; }
};

inline constexpr int kQueueDepth = 4;

struct QueueSlot {
  Task task;
  ptx::Barrier published;  ///< by the scheduler
  ptx::Barrier unblocked;  ///< by the first loader, once nothing that the task needs is missing
  ptx::Barrier done;       ///< by the consumers
  ptx::Barrier free;       ///< by the loaders and the finisher
};

struct Control {
  QueueSlot queue[kQueueDepth];
  float4 block_scales[kMaxStages][2];
  ptx::Barrier weights_landed[kMaxStages];
  union {
    ptx::Barrier tokens_landed[kMaxStages];  ///< wide blocks count tokens with the weights
    ptx::Barrier other_empty[kMaxStages];    ///< in a pair
  };
  ptx::Barrier empty[kMaxStages];
  ptx::Barrier staging_full;
  ptx::Barrier staging_empty;
  ptx::Barrier mailbox;      ///< in a pair's second block, a ticket has come; in its first, the last one was read
  ptx::Barrier rows_landed;  ///< of a delivery, and with them the sum's targets
  std::uint32_t ticket;
  int tile_count;
  std::uint64_t call;  ///< of a delivery

  template <class C>
  __device__ void init(int lane) {
    if (lane < kMaxStages) {
      weights_landed[lane].init(C::kWide ? 1 + 32 : 1);
      (C::kWide ? other_empty : tokens_landed)[lane].init(C::kWide ? 1 : 32);
      empty[lane].init_for_warps(C::kConsumerWarps);
    }
    if (lane < kQueueDepth) {
      queue[lane].published.init_for_warps(1);
      queue[lane].unblocked.init_for_warps(1);
      queue[lane].done.init_for_warps(C::kConsumerWarps);
      queue[lane].free.init_for_warps(C::kLoaders + 1);
    }
    if (lane == 0) {
      staging_full.init_for_warps(C::kConsumerWarps);
      staging_empty.init_for_warps(1);
      mailbox.init(1);
      if constexpr (C::kMayScatter) rows_landed.init_for_warps(1);
    }
  }
};

static_assert(sizeof(Control) <= kControlBytes);

template <class T = std::byte>
__device__ __forceinline__ T* shared_at(int offset) {
  extern __shared__ __align__(1024) std::byte shared_memory[];
  return reinterpret_cast<T*>(shared_memory + offset);
}

__device__ __forceinline__ Control& control() { return *shared_at<Control>(0); }

__device__ __forceinline__ Plan local_plan(const Parameters& p) {
  return {&control().tile_count, shared_at<Tile>(p.shared.tiles), shared_at<int>(p.shared.entries),
          shared_at<Target>(p.shared.targets)};
}

template <class C>
__device__ __forceinline__ Plan plan_of(const Parameters& p) {
  return !C::kWide && p.local_sort ? local_plan(p) : p.plan;
}

__device__ __forceinline__ AtomRows staging_of(const Parameters& p) {
  return {shared_at(p.shared.staging), static_cast<std::uint32_t>(p.shared.atom_bytes)};
}

/// A warp's place in the queue of tasks.
struct QueueCursor {
  std::uint32_t position = 0;

  [[nodiscard]] __device__ QueueSlot& slot() const { return control().queue[position % kQueueDepth]; }
  [[nodiscard]] __device__ std::uint32_t parity() const { return position / kQueueDepth % 2; }
  __device__ void advance() { ++position; }

  [[nodiscard]] __device__ Task wait() const {
    slot().published.wait(parity());
    int words[sizeof(Task) / sizeof(int)];
    memcpy(words, &slot().task, sizeof(Task));
#pragma unroll
    for (int& word : words) word = ptx::uniform(word);
    Task task;
    memcpy(&task, words, sizeof(Task));
    return task;
  }
};

/// A warp's place in the ring of stages.
struct RingCursor : ptx::RingPlace {
  bool has_lapped = false;

  __device__ void advance(const Parameters& p) {
    if (RingPlace::advance(p.shared.stages)) has_lapped = true;
  }

  [[nodiscard]] __device__ ptx::Barrier& weights_landed() const { return control().weights_landed[stage]; }

  template <class C>
  [[nodiscard]] __device__ ptx::Barrier& tokens_landed() const {
    return C::kWide ? weights_landed() : control().tokens_landed[stage];
  }

  template <class C>
  __device__ void wait_until_full() const {
    if constexpr (C::kWide) {
      weights_landed().wait_in_cluster(parity);
    } else {
      weights_landed().wait_with(tokens_landed<C>(), parity);
    }
  }

  /// Returns at once in the first lap, where that stage never was.
  __device__ void wait_for_earlier_weights(const Parameters& p) const {
    const int earlier = stage - p.shared.stages_in_flight;
    control().weights_landed[earlier < 0 ? earlier + p.shared.stages : earlier].wait(earlier < 0 ? parity ^ 1 : parity);
  }

  __device__ void wait_until_empty() const { control().empty[stage].wait(parity ^ 1); }

  /// Either block of a pair fills this stage's weights in both. Their schedulers tell each other that it is empty,
  /// which keeps the fence for that out of the consumers' loop.
  __device__ void wait_until_other_is_empty() const {
    ptx::arrive_in_other(control().other_empty[stage]);
    control().other_empty[stage].wait_in_cluster(parity);
  }

  __device__ void release() const { control().empty[stage].arrive_as_warp(); }

  [[nodiscard]] __device__ std::byte* weights(const Parameters& p) const {
    return shared_at(kControlBytes + stage * p.shared.stage_bytes);
  }

  [[nodiscard]] __device__ AtomRows tokens(const Parameters& p) const {
    return {weights(p) + p.shared.stage_tokens, static_cast<std::uint32_t>(p.shared.atom_bytes)};
  }

  template <class C>
  [[nodiscard]] __device__ float* token_scales(const Parameters& p, int block) const {
    return shared_at<float>(p.shared.token_scales) +
           (stage * C::kStageBlocks + block) * (p.shared.atom_bytes / codec::kAtomBytes);
  }
};

}  // namespace moesaic::hopper
