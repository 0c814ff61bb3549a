#pragma once

#include <cstddef>
#include <cstdint>

#include "hopper/arrangement.hpp"
#include "hopper/pieces.cuh"
#include "hopper/sort.cuh"
#include "moesaic/workspace.hpp"
#include "routing/lane_map.hpp"

namespace moesaic::hopper {

/// Counts of finished tasks, which later tasks wait on.
struct Progress {
  int second_gemm[kMaxSlabs];
  int combine[kMaxSlabs];
  int first_gemm[kMaxLocalPairs];  ///< by tile; as long as needed where it lies in scratch
};

/// The workspace's counters. Calls use the two sets in turn, and each clears the other for the next.
struct Counters {
  static constexpr std::uint32_t kSetBit = 1U << 31;

  alignas(128) std::uint32_t ticket;  ///< the next task, and this call's set
  alignas(128) Progress sets[2];
};

static_assert(sizeof(Counters) <= Workspace::kCounterBytes);

/// 16-bit rows [T, H], or the staged copy of x.
struct Rows {
  std::byte* data;
  std::int64_t stride;  ///< in bytes

  static Rows of(const std::optional<Tensor>& tensor) {
    if (!tensor) return {};
    return {static_cast<std::byte*>(tensor->data),
            tensor->strides[0] * static_cast<std::int64_t>(size_of(tensor->dtype))};
  }

  [[nodiscard]] __device__ std::byte* row(int index) const { return data + index * stride; }
};

/// Everything that the weighted sum needs besides its targets.
struct Sum {
  Rows y;
  Rows out;
  Rows addend;
  int hidden;
  int per_token;
  bool fp16;
  bool unit_gates;
  /// The first GEMM's tasks mark Y as unwritten, and the sum waits for its values in place of a count. That saves the
  /// call's last step a fence and a round trip.
  bool polled = false;
  bool discards = false;  ///< L2 may still hold a slab when it has been summed
};

/// Top-k within the kernel, which saves a few tokens a launch.
struct FusedRouting {
  static constexpr int kMaxTokens = 8;  ///< a warp each

  int tokens = 0;  ///< 0 where the ids are given
  routing::LaneMap map{};
  routing::Selection selection{};
  void* stand_in = nullptr;  ///< for a rehearsal by the last warp, if that has no token
};

struct Parameters {
  SlotLayout layout;
  SharedLayout shared;
  TaskList tasks;
  TileCut cut;
  int team;         ///< blocks that share each task, as a cluster: 1 or 2
  bool by_cell[2];  ///< that GEMM's row tiles are single cells
  Choices choices;
  Sum sum;
  UnreducedTargets unreduced;

  const std::byte* slots;
  std::int64_t slot_stride;
  const std::byte* shared_slot;
  ActivationKind activation;
  bool static_scales;
  bool power_of_two_scales;

  Rows x;
  int x_row_bytes;
  bool x_fp16;
  float* x_scales;  ///< [T][block] if x is staged as FP8
  int x_scale_stride;
  bool permuted;  ///< x is staged as the first GEMM's operand, with a row for each pair
  Operand operands[2];

  Counters* counters;
  bool local_sort;
  Plan plan;  ///< with `progress`, unused if `local_sort`
  Progress* progress;
  FusedRouting routing;
  HeadStart head_start;

  [[nodiscard]] __device__ const Operand& h() const { return operands[kSecondGemm]; }
  [[nodiscard]] __device__ const SlotHeader& header() const { return *reinterpret_cast<const SlotHeader*>(slots); }

  [[nodiscard]] __device__ const std::byte* slot_of(int expert) const {
    return expert == choices.experts ? shared_slot : slots + expert * slot_stride;
  }

  [[nodiscard]] __device__ std::byte* home_of(int pair) const {
    const Inbox& inbox = choices.inbox;
    if (!choices.is_delivered()) return sum.y.row(pair);
    const int row = pair / choices.per_token;
    const int token = row / inbox.ranks;
    std::byte* const memory = inbox.link.own->memories[row - token * inbox.ranks.value];
    return Rows{memory + inbox.results, inbox.result_pitch}.row(pair - (row - token) * choices.per_token.value);
  }

  [[nodiscard]] __device__ ScaleRule scale_rule(Gemm gemm) const {
    return {static_scales ? (gemm == kFirstGemm ? header().x_scale : header().h_scale) : 0.0F, power_of_two_scales};
  }
};

}  // namespace moesaic::hopper
