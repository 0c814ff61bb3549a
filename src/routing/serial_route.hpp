#pragma once

#include <array>
#include <cmath>
#include <cstdint>

#include "routing/selection.hpp"

/// Routing one token, step by step: the definition, and what the CPU runs.
namespace moesaic::routing {

struct SerialScratch {
  std::array<Key, limits::kMaxExperts> expert_keys;
  std::array<Key, limits::kMaxExperts> group_keys;
  std::array<int, limits::kMaxTopK> ids;
  std::array<float, limits::kMaxTopK> scores;
};

inline constexpr int kFirstPlace = -1;

/// The index that ranks next after `previous`, or first after kFirstPlace. The lower index wins a tie.
MOESAIC_SHARED int next_best(const Key* keys, int count, int previous) {
  int best = -1;
  for (int i = 0; i < count; ++i) {
    const bool ranks_later =
        previous == kFirstPlace || keys[i] < keys[previous] || (keys[i] == keys[previous] && i > previous);
    if (ranks_later && (best < 0 || keys[i] > keys[best])) best = i;
  }
  return best;
}

MOESAIC_SHARED SoftmaxRow softmax_of_row(const Selection& selection, std::int64_t row) {
  if (selection.score != Score::softmax) return {};
  float largest = -INFINITY;
  for (int e = 0; e < selection.experts; ++e) largest = fmaxf(largest, selection.logit(row, e));
  if (!selection.needs_softmax_total()) return {largest};
  float total = 0.0F;
  for (int e = 0; e < selection.experts; ++e) total += score_of(Score::softmax, selection.logit(row, e), {largest});
  return {largest, 1.0F / total};
}

MOESAIC_SHARED void rank_experts(const Selection& selection, std::int64_t row, SoftmaxRow softmax, Key* keys) {
  const Tensor& bias = selection.bias;
  for (int e = 0; e < selection.experts; ++e) {
    float value = selection.logit(row, e);
    if (selection.ranks_by_score()) value = score_of(selection.score, value, softmax);
    if (bias.data != nullptr) value += load_float(bias.data, bias.dtype, e * bias.strides[0]);
    keys[e] = key_of(value);
  }
}

MOESAIC_SHARED void rule_out_groups(const Selection& selection, Key* expert_keys, Key* group_keys) {
  const Groups& groups = selection.groups;
  const int size = selection.experts / groups.count;
  const Key* members = expert_keys;
  for (int group = 0; group < groups.count; ++group, members += size) {
    float sum = 0.0F;
    for (int place = 0, member = kFirstPlace; place < groups.rank_by; ++place) {
      member = next_best(members, size, member);
      sum += value_of(members[member]);
    }
    group_keys[group] = key_of(sum);
  }
  for (int place = 0, group = kFirstPlace; place < groups.count; ++place) {
    group = next_best(group_keys, groups.count, group);
    if (place < groups.keep) continue;
    for (int e = group * size; e < (group + 1) * size; ++e) expert_keys[e] = kRuledOut;
  }
}

MOESAIC_SHARED void route_serially(const Selection& selection, std::int64_t row, SerialScratch& scratch,
                                   const ChoiceTensors& out) {
  if (selection.is_padding(row)) {
    for (int slot = 0; slot < selection.top_k; ++slot) out.store(row, slot, {});
    return;
  }
  const SoftmaxRow softmax = softmax_of_row(selection, row);
  Key* keys = scratch.expert_keys.data();
  if (!selection.has_table()) rank_experts(selection, row, softmax, keys);
  if (selection.has_groups()) rule_out_groups(selection, keys, scratch.group_keys.data());

  float total = 0.0F;
  for (int slot = 0, id = kFirstPlace; slot < selection.top_k; ++slot) {
    id = selection.has_table() ? look_up(selection, row, slot) : next_best(keys, selection.experts, id);
    scratch.ids[slot] = id;
    scratch.scores[slot] = id == kNoExpert ? 0.0F : score_of(selection.score, selection.logit(row, id), softmax);
    total += scratch.scores[slot];
  }
  for (int slot = 0; slot < selection.top_k; ++slot) {
    const int id = scratch.ids[slot];
    out.store(row, slot, id == kNoExpert ? Choice{} : Choice{id, gate_of(selection, scratch.scores[slot], total)});
  }
}

}  // namespace moesaic::routing
