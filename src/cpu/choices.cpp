#include "cpu/choices.hpp"

#include <atomic>

#include "formats/elements.hpp"
#include "moesaic/limits.hpp"

namespace moesaic::cpu {
namespace {

constexpr int kNowhere = -1;

struct Choice {
  int queue;
  float gate;
};

int slot_of(const ExpertsCall& call, std::int64_t id) {
  const ExpertsSpec& spec = call.spec;
  if (spec.total_experts > 0 && (id < -1 || id > spec.total_experts) && call.status != nullptr) {
    std::atomic_ref(*call.status).store(1);
  }
  if (id < 0) return kNowhere;
  std::int64_t slot = id - spec.first_expert;
  if (call.expert_map) {
    slot = id < call.expert_map->count() ? static_cast<const std::int32_t*>(call.expert_map->data)[id] : kNowhere;
  }
  return slot >= 0 && slot < spec.experts ? static_cast<int>(slot) : kNowhere;
}

Choice read_choice(const ExpertsCall& call, int token, int choice) {
  if (call.token_count != nullptr && call.first_token + token >= *call.token_count) return {kNowhere, 0};
  const auto offset_in = [&](const Tensor& tensor) { return token * tensor.strides[0] + choice * tensor.strides[1]; };
  if (call.shared && choice == call.top_k) {
    const std::optional<Tensor>& gates = call.shared->gates;
    return {call.spec.experts, gates ? load_float(gates->data, gates->dtype, token * gates->strides[0]) : 1.0F};
  }

  const float gate = call.gates ? load_float(call.gates->data, call.gates->dtype, offset_in(*call.gates)) : 1.0F;
  if (!call.ids) return {0, gate};
  const Tensor& ids = *call.ids;
  const std::int64_t id = ids.dtype == DType::i64 ? static_cast<const std::int64_t*>(ids.data)[offset_in(ids)]
                                                  : static_cast<const std::int32_t*>(ids.data)[offset_in(ids)];
  if (call.packed_ids) return {slot_of(call, id >> 16), from_bf16(static_cast<std::uint16_t>(id))};
  return {slot_of(call, id), gate};
}

}  // namespace

Choices::Choices(const ExpertsCall& call) : per_token(call.top_k + (call.shared ? 1 : 0)) {
  for (int slot = 0; slot < call.spec.experts; ++slot) queues.push_back({call.storage.select(0, slot).data});
  if (call.shared) queues.push_back({call.shared->slot});

  std::vector<int> queue_of;
  for (int token = 0; token < call.tokens; ++token) {
    for (int choice = 0; choice < per_token; ++choice) {
      const auto [queue, gate] = read_choice(call, token, choice);
      queue_of.push_back(queue);
      gates.push_back(call.spec.gates_on_input ? 1.0F : gate);
      if (queue != kNowhere) queues[queue].visits.push_back({token, call.spec.gates_on_input ? gate : 1.0F});
    }
  }

  std::vector<std::int32_t> next_row;
  std::int32_t row = call.first_row;
  for (Queue& queue : queues) {
    next_row.push_back(queue.first_row = row);
    row += round_up(static_cast<int>(queue.visits.size()), limits::kRowAlignment);
  }
  for (const int queue : queue_of) index.push_back(queue == kNowhere ? -1 : next_row[queue]++);
}

}  // namespace moesaic::cpu
