#include "bench/random_block.hpp"

#include <cmath>

#include "bench/models.hpp"
#include "formats/activation.hpp"

namespace moesaic::bench {
namespace {

constexpr float kSelectionBiasDeviation = 0.02F;

/// `rows` linear functions of a token.
Matrices draw_linear(const Model& model, int rows, Device device, std::uint64_t seed) {
  Matrices weight({.dtype = activation_dtype(model)}, {1, rows, model.hidden}, device);
  weight.draw(seed, 1 / std::sqrt(static_cast<float>(model.hidden)));
  return weight;
}

Buffer only_matrix(const Matrices& matrices) { return {matrices.data().select(0, 0), matrices.data().owner}; }

/// Every row of `x` names matrix 0, or expert 0.
std::vector<std::int32_t> all_first(const Tensor& x) { return std::vector<std::int32_t>(x.shape[0], 0); }

Model shared_expert_of(Model model) {
  model.experts = model.expert_ranks = 1;
  model.intermediate = model.shared_intermediate;
  model.gates_on_input = false;
  return model;
}

}  // namespace

RandomBlock::RandomBlock(const Model& model, Device device, std::uint64_t seed)
    : routed(model, device, random_bits(seed, 0)),
      router_weight(draw_linear(model, model.experts, device, random_bits(seed, 1))),
      block{model.router, Experts(routed.weights(), routed.options()), only_matrix(router_weight)} {
  if (model.selection_bias) {
    block.router.bias = Buffer::allocate(DType::fp32, device, {model.experts});
    fill(*block.router.bias, Distribution::normal, kSelectionBiasDeviation, random_bits(seed, 2));
  }
  if (model.shared_intermediate == 0) return;
  shared.emplace(shared_expert_of(model), device, random_bits(seed, 3));
  block.shared.emplace(shared->weights(), shared->options());
  if (!model.shared_gate) return;
  shared_gate = draw_linear(model, 1, device, random_bits(seed, 4));
  block.shared_gate = only_matrix(*shared_gate);
}

void RandomBlock::route(const Tensor& x, const Tensor& ids, const Tensor& gates) const {
  const Buffer logits = router_weight.multiply(all_first(x), x);
  block.router.route(logits, ids, gates);
  synchronize(x.device);
}

void RandomBlock::add_shared_reference(const Tensor& x, std::span<float> sums) const {
  if (!shared) return;
  std::vector<float> gates(x.shape[0], 1);
  if (shared_gate) {
    gates = download<float>(shared_gate->multiply(all_first(x), x));
    for (float& gate : gates) gate = sigmoid(gate);
  }
  shared->add_reference(x, all_first(x), gates, sums);
}

Work RandomBlock::work_beside_experts(int tokens) const {
  Work work{router_weight.bytes_per_matrix(), 2.0 * tokens * static_cast<double>(router_weight.data().count())};
  if (shared) {
    work.bytes += shared->bytes_per_expert() + (shared_gate ? shared_gate->bytes_per_matrix() : 0);
    work.operations += tokens * shared->operations_per_row();
  }
  return work;
}

}  // namespace moesaic::bench
