#include "bench/plain_experts.hpp"

#include <algorithm>
#include <cmath>

#include "bench/models.hpp"
#include "core/activation.hpp"

namespace moesaic::bench {
namespace {

constexpr float kBiasDeviation = 0.25F;

}  // namespace

PlainExperts::PlainExperts(const Model& model, Device device, std::uint64_t seed)
    : model_(model),
      up_(draw(model.intermediate, model.hidden, device, random_bits(seed, 0))),
      down_(draw(model.hidden, model.intermediate, device, random_bits(seed, 1))) {
  if (model.gated) gate_ = draw(model.intermediate, model.hidden, device, random_bits(seed, 2));
}

PlainExperts::Projection PlainExperts::draw(int outputs, int inputs, Device device, std::uint64_t seed) const {
  const int experts = model_.local_experts();
  Projection projection{Matrices(encoding_of(model_, outputs, inputs), {experts, outputs, inputs}, device), {}};
  projection.matrices.draw(seed, 1 / std::sqrt(static_cast<float>(inputs)));  // a unit input gives a unit output
  if (model_.biases) {
    projection.bias = Matrices({.dtype = activation_dtype(model_)}, {1, experts, outputs}, device);
    projection.bias->draw(~seed, kBiasDeviation);
  }
  return projection;
}

ExpertWeights PlainExperts::weights() const {
  const auto weights_of = [&](const Projection& projection) {
    Weights weights = projection.matrices.as_weights(model_.format);
    if (projection.bias) weights.bias = projection.bias->data().select(0, 0);
    return weights;
  };
  return {gate_ ? std::optional(weights_of(*gate_)) : std::nullopt, weights_of(up_), weights_of(down_)};
}

ExpertsOptions PlainExperts::options() const {
  ExpertsOptions options{.activation = model_.activation, .math = model_.math, .gates_on_input = model_.gates_on_input};
  if (model_.expert_ranks > 1) options.total_experts = model_.experts;
  return options;
}

double PlainExperts::bytes_per_expert() const {
  const auto bytes = [&](const Projection& projection) {
    return projection.matrices.bytes_per_matrix() +
           (projection.bias ? projection.bias->bytes_per_matrix() / model_.local_experts() : 0);
  };
  return bytes(up_) * (gate_ ? 2 : 1) + bytes(down_);
}

double PlainExperts::operations_per_row() const { return (gate_ ? 6.0 : 4.0) * model_.hidden * model_.intermediate; }

std::vector<float> PlainExperts::project(const Projection& projection, std::span<const std::int32_t> experts,
                                         const Tensor& vectors, std::span<const float> factors) {
  const auto outputs = static_cast<std::size_t>(projection.matrices.shape().rows);
  std::vector<float> rows = download<float>(projection.matrices.multiply(experts, vectors));
  std::vector<float> biases(rows.size());
  if (projection.bias) {
    std::vector<std::int32_t> in_range(experts.begin(), experts.end());
    std::ranges::replace(in_range, -1, 0);
    biases = download<float>(projection.bias->gather(0, in_range));
  }
  for (std::size_t row = 0; row < experts.size(); ++row) {
    for (std::size_t i = row * outputs; i < (row + 1) * outputs; ++i) rows[i] = rows[i] * factors[row] + biases[i];
  }
  return rows;
}

void PlainExperts::add_reference(const Tensor& x, std::span<const std::int32_t> ids, std::span<const float> gates,
                                 std::span<float> sums) const {
  std::vector<std::int32_t> experts(ids.begin(), ids.end());
  std::ranges::replace_if(experts, [&](int id) { return id >= model_.local_experts(); }, -1);
  const std::vector<float> ones(ids.size(), 1);
  const std::span<const float> before = model_.gates_on_input ? gates : ones;
  const std::span<const float> after = model_.gates_on_input ? ones : gates;

  const ActivationKind kind = model_.activation.kind;
  const std::vector<ActivationParameters> slots =
      parameters_of(model_.activation, ExpertsSpec::of(weights(), options()));
  std::vector<float> h = project(up_, experts, x, before);
  const std::vector<float> gate = gate_ ? project(*gate_, experts, x, before) : std::vector<float>();
  const auto width = static_cast<std::size_t>(model_.intermediate);
  for (std::size_t row = 0; row < ids.size(); ++row) {
    if (experts[row] < 0) continue;
    const ActivationParameters& slot = slots[experts[row]];
    for (std::size_t i = row * width; i < (row + 1) * width; ++i) {
      h[i] = gate_ ? gate_factor(kind, gate[i], slot) * up_factor(kind, h[i], slot) : gate_factor(kind, h[i], slot);
    }
  }

  const Tensor h_rows = Tensor::of(h.data(), DType::fp32, Device::cpu(), {std::ssize(ids), model_.intermediate});
  const std::vector<float> y = project(down_, experts, Buffer::copy_of(h_rows, x.device), ones);
  const auto hidden = static_cast<std::size_t>(model_.hidden);
  const std::size_t top_k = ids.size() / static_cast<std::size_t>(x.shape[0]);
  for (std::size_t row = 0; row < ids.size(); ++row) {
    if (experts[row] < 0) continue;
    const std::span<float> sum = sums.subspan(row / top_k * hidden, hidden);
    for (std::size_t column = 0; column < hidden; ++column) sum[column] += after[row] * y[row * hidden + column];
  }
}

}  // namespace moesaic::bench
