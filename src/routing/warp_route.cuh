#pragma once

#include <cstdint>
#include <type_traits>

#include "ptx/grid.cuh"
#include "routing/lane_map.hpp"
#include "routing/prefetch.cuh"
#include "routing/selection.hpp"

/// One warp routes one token from registers, as `route_serially` defines it. Each lane sorts its own keys once; a
/// choice then costs one warp-wide maximum of the lanes' best.
namespace moesaic::routing {
namespace warp {

using ptx::kWholeWarp;

__device__ __forceinline__ float sum(float value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(kWholeWarp, value, distance);
  return value;
}

template <DType kType>
__device__ __forceinline__ void load_vector(const void* data, std::int64_t index, float* values) {
  using Vector = std::conditional_t<kType == DType::fp32, float4, ushort4>;
  const Vector vector = static_cast<const Vector*>(data)[index];
  const decltype(vector.x) elements[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
  for (int i = 0; i < LaneMap::kVector; ++i) values[i] = load_float(elements, kType, i);
}

/// Places past the run's end repeat its start. With no branch between them, all the loads are in flight at once.
template <DType kType, int kCount>
__device__ __forceinline__ void load_run(const void* data, std::int64_t start, std::int64_t stride, Run run,
                                         bool vectors, float (&values)[kCount]) {
  if (vectors) {
    const std::int64_t first = (start + run.first) >> 2;
#pragma unroll
    for (int i = 0; i < kCount; i += LaneMap::kVector) {
      load_vector<kType>(data, first + (i < run.count ? i / LaneMap::kVector : 0), values + i);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = load_float(data, kType, start + (run.first + (i < run.count ? i : 0)) * stride);
    }
  }
}

template <int kCount>
__device__ __forceinline__ void load_logits(const Tensor& logits, std::int64_t row, Run run, bool vectors,
                                            float (&values)[kCount]) {
  const std::int64_t start = row * logits.strides[0];
  if (logits.dtype == DType::fp32) {
    load_run<DType::fp32>(logits.data, start, logits.strides[1], run, vectors, values);
  } else if (logits.dtype == DType::bf16) {
    load_run<DType::bf16>(logits.data, start, logits.strides[1], run, vectors, values);
  } else {
    load_run<DType::fp16>(logits.data, start, logits.strides[1], run, vectors, values);
  }
}

template <int kCount>
__device__ __forceinline__ SoftmaxRow softmax_of_row(const Selection& selection, const float (&logits)[kCount],
                                                     Run run) {
  float largest = logits[0];
#pragma unroll
  for (int i = 1; i < kCount; ++i) largest = fmaxf(largest, logits[i]);
  largest = value_of(__reduce_max_sync(kWholeWarp, key_of(largest)));
  if (!selection.needs_softmax_total()) return {largest};
  float total = 0.0F;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const float term = score_of(Score::softmax, logits[i], {largest});
    total += i < run.count ? term : 0.0F;
  }
  return {largest, 1.0F / sum(total)};
}

template <Score kScore, int kCount>
__device__ __forceinline__ void score_all_if(Score score, SoftmaxRow softmax, float (&values)[kCount]) {
  if (score != kScore) return;
#pragma unroll
  for (float& value : values) value = score_of(kScore, value, softmax);
}

__device__ __forceinline__ void order(Key& larger, Key& smaller) {
  const Key first = larger;
  larger = max(first, smaller);
  smaller = min(first, smaller);
}

/// Batcher's odd-even merge of the two sorted halves of every kStep-th key.
template <int kCount, int kStep>
__device__ __forceinline__ void merge(Key* keys) {
  if constexpr (2 * kStep >= kCount) {
    order(keys[0], keys[kStep]);
  } else {
    merge<kCount, 2 * kStep>(keys);
    merge<kCount, 2 * kStep>(keys + kStep);
#pragma unroll
    for (int i = kStep; i + kStep < kCount; i += 2 * kStep) order(keys[i], keys[i + kStep]);
  }
}

template <int kCount>
__device__ __forceinline__ void sort_descending(Key* keys) {
  if constexpr (kCount > 1) {
    sort_descending<kCount / 2>(keys);
    sort_descending<kCount / 2>(keys + kCount / 2);
    merge<kCount, 1>(keys);
  }
}

/// Whether this lane's group is among those kept, given the lane's two best keys.
__device__ __forceinline__ bool group_is_kept(const Groups& groups, const LaneMap& map, int lane, Key best,
                                              Key second) {
  for (int distance = 1; distance < 1 << map.group_shift; distance *= 2) {
    Key other_best = __shfl_xor_sync(kWholeWarp, best, distance);
    second = max(second, __shfl_xor_sync(kWholeWarp, second, distance));
    order(best, other_best);
    second = max(second, other_best);
  }
  const Key own = groups.rank_by == 1 ? best : key_of(value_of(best) + value_of(second));
  int place = 0;
#pragma unroll 8
  for (int group = 0; group < groups.count; ++group) {
    const Key other = __shfl_sync(kWholeWarp, own, group << map.group_shift);
    place += other > own || (other == own && group < lane >> map.group_shift);
  }
  return place < groups.keep;
}

/// Lane j < top_k gets the expert in place j.
template <int kCount>
__device__ __forceinline__ int select(const Selection& selection, const LaneMap& map, int lane, Run run,
                                      const Key (&keys)[kCount]) {
  Key queue[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) queue[i] = keys[i];
  sort_descending<kCount>(queue);
  if (selection.has_groups() && !group_is_kept(selection.groups, map, lane, queue[0], queue[1])) queue[0] = kRuledOut;

  const unsigned up_to_here = kWholeWarp >> (kLanes - 1 - lane);
  Key chosen = kRuledOut;
  unsigned holders = 1;
#pragma unroll 2
  for (int place = 0; place < selection.top_k; ++place) {
    const Key best = __reduce_max_sync(kWholeWarp, queue[0]);
    const unsigned tied = __ballot_sync(kWholeWarp, queue[0] == best);
    if (lane == place) {
      chosen = best;
      holders = tied;
    }
    const bool wins = (tied & up_to_here) == 1U << lane;
#pragma unroll
    for (int i = 0; i + 1 < kCount; ++i) queue[i] = wins ? queue[i + 1] : queue[i];
    if (wins) queue[kCount - 1] = kRuledOut;
  }

  // The queues carry no indices, so each choice now finds its key in the winner's run.
  const int winner = __ffs(static_cast<int>(holders)) - 1;
  unsigned matches = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) matches |= __shfl_sync(kWholeWarp, keys[i], winner) == chosen ? 1U << i : 0U;
  // Equal keys of one run fill consecutive places, and each skips the matches of those before it.
  const bool new_key = __shfl_up_sync(kWholeWarp, chosen, 1) != chosen;
  const bool new_winner = __shfl_up_sync(kWholeWarp, winner, 1) != winner;
  const unsigned starts = __ballot_sync(kWholeWarp, lane == 0 || lane >= selection.top_k || new_key || new_winner);
#pragma unroll 1
  for (int place = kLanes - 1 - __clz(static_cast<int>(starts & up_to_here)); place < lane; ++place) {
    matches &= matches - 1;
  }
  return __shfl_sync(kWholeWarp, run.first, winner) + __ffs(static_cast<int>(matches)) - 1;
}

}  // namespace warp

/// Called by a whole warp, before it waits for the previous kernel.
__device__ __forceinline__ void prefetch_bias(const Selection& selection, int lane) {
  prefetch_words(selection.bias.data, selection.experts, lane, selection.bias.strides[0]);
}

/// Called by a whole warp. Lane j < top_k returns choice j, and the others no expert. kCount is 4, 8, 16 or 32, and at
/// least `map.per_lane`; it costs about 3·kCount + 16 registers.
template <int kCount>
__device__ __forceinline__ Choice route_with_warp(const Selection& selection, const LaneMap& map, std::int64_t row,
                                                  int lane) {
  // Padding rows are routed like any other and dropped at the end, so that no load waits for the token count.
  const bool padding = selection.is_padding(row);
  const Run run = map.run_of(lane);
  float bias[kCount] = {};
  if (selection.bias.data != nullptr) {
    warp::load_run<DType::fp32>(selection.bias.data, 0, selection.bias.strides[0], run, map.vectors, bias);
  }
  float values[kCount];
  warp::load_logits(selection.logits, row, run, map.vectors, values);
  const SoftmaxRow softmax =
      selection.score == Score::softmax ? warp::softmax_of_row(selection, values, run) : SoftmaxRow{};

  int id = kNoExpert;
  if (selection.has_table()) {
    if (lane < selection.top_k) id = look_up(selection, row, lane);
  } else {
    if (selection.ranks_by_score()) {
      warp::score_all_if<Score::softmax>(selection.score, softmax, values);
      warp::score_all_if<Score::sigmoid>(selection.score, softmax, values);
      warp::score_all_if<Score::sqrt_softplus>(selection.score, softmax, values);
    }
    Key keys[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) keys[i] = i < run.count ? key_of(values[i] + bias[i]) : kRuledOut;
    id = warp::select(selection, map, lane, run, keys);
  }

  const bool chosen = lane < selection.top_k && id != kNoExpert && !padding;
  const float score = chosen ? score_of(selection.score, selection.logit(row, id), softmax) : 0.0F;
  const float total = selection.renormalize ? warp::sum(score) : 0.0F;
  return chosen ? Choice{id, gate_of(selection, score, total)} : Choice{};
}

/// The same within a kernel that has other work, for a map that `is_small`.
__device__ __forceinline__ Choice route_with_few_registers(const Selection& selection, const LaneMap& map,
                                                           std::int64_t row, int lane) {
  if (map.per_lane <= 4) return route_with_warp<4>(selection, map, row, lane);
  if (map.per_lane <= 8) return route_with_warp<8>(selection, map, row, lane);
  return route_with_warp<LaneMap::kSmallPerLane>(selection, map, row, lane);
}

/// By the time a kernel runs again the caches have lost its code, and fetching that takes as long as routing does. So a
/// spare warp goes through the motions while the kernel before is still at work, on row 0 of this selection. It reads
/// only `stand_in`: any aligned memory of a float for each expert. The map must have `vectors`.
__device__ __forceinline__ Selection rehearsal_if(bool rehearses, Selection selection, void* stand_in) {
  if (!rehearses) return selection;
  selection.logits.data = stand_in;
  selection.bias.data = selection.bias.data != nullptr ? stand_in : nullptr;
  selection.table.data = nullptr;
  selection.token_count = nullptr;
  return selection;
}

}  // namespace moesaic::routing
