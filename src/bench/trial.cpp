#include "bench/trial.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "bench/models.hpp"

namespace moesaic::bench {
namespace {

/// Short calls need many to hide a graph's launch and to outlast L2.
int call_count(Device device, int tokens) { return device.is_cuda() && tokens <= 512 ? 16 : 2; }

std::size_t workspace_bytes(const Block& block, const Case& call) {
  return call.scope == Scope::block ? block.workspace_bytes(call.tokens)
                                    : block.experts.workspace_bytes(call.tokens, block.router.top_k);
}

template <class T>
std::vector<T> download_rows(const Tensor& matrix, std::span<const std::int32_t> rows) {
  const std::vector<T> all = download<T>(matrix);
  std::vector<T> chosen;
  for (const std::int64_t row : rows) {
    chosen.insert(chosen.end(), all.begin() + row * matrix.shape[1], all.begin() + (row + 1) * matrix.shape[1]);
  }
  return chosen;
}

}  // namespace

std::vector<std::int32_t> spread_rows(int rows, int count) {
  std::vector<std::int32_t> chosen(std::min(rows, count));
  const std::int64_t steps = std::max<std::int64_t>(std::ssize(chosen) - 1, 1);
  for (std::int64_t i = 0; i < std::ssize(chosen); ++i) chosen[i] = static_cast<std::int32_t>(i * (rows - 1) / steps);
  return chosen;
}

Trial::Trial(const Model& model, std::span<const RandomBlock> layers, const Case& call)
    : model_(model),
      layers_(layers),
      case_(call),
      device_(layers[0].block.experts.device()),
      x_({.dtype = activation_dtype(model)}, {call_count(device_, call.tokens), call.tokens, model.hidden}, device_),
      ids_(Buffer::allocate(DType::i32, device_, {calls(), call.tokens, model.router.top_k})),
      gates_(Buffer::allocate(DType::fp32, device_, ids_.sizes())),
      out_({.dtype = activation_dtype(model)}, {1, call.tokens, model.hidden}, device_),
      workspace_(device_, workspace_bytes(layers[0].block, call)) {
  if (call.input) quantized_.emplace(encoding_of(*call.input, call.tokens, model.hidden), x_.shape(), device_);
  if (call.scope == Scope::unreduced) {
    const int top_k = model.router.top_k;
    const std::int64_t rows = layers[0].block.experts.spec().unreduced_rows(call.tokens, top_k);
    unreduced_ = {Buffer::allocate(activation_dtype(model), device_, {rows, model.hidden}),
                  Buffer::allocate(DType::fp32, device_, {call.tokens, top_k}),
                  Buffer::allocate(DType::i32, device_, {call.tokens, top_k})};
  }
  draw_inputs(0);
}

void Trial::draw_inputs(std::uint64_t seed) const {
  x_.draw(random_bits(seed, 10), 1);
  if (quantized_) quantized_->draw(random_bits(seed, 11), 1);
  if (case_.scope == Scope::block) {
    const std::vector<std::int32_t> rows = spread_rows(case_.tokens, case_.tokens);
    for (int index = 0; index < calls(); ++index) {
      layer(index).route(x_.gather(index, rows), ids_.select(0, index), gates_.select(0, index));
    }
    return;
  }
  run(device_, DrawRouting{std::int64_t{calls()} * case_.tokens, case_.tokens, model_.router.top_k, model_.experts,
                           model_.local_experts(), case_.pattern, random_bits(seed, 12),
                           static_cast<std::int32_t*>(ids_.data), static_cast<float*>(gates_.data)});
}

void Trial::enqueue(int index, Scope scope, Launch launch) const {
  launch.stream = timing_stream(device_);
  const Block& block = layer(index).block;
  const Input x = (quantized_ ? *quantized_ : x_).as_input(index, case_.input);
  const Routing routing{ids_.select(0, index), gates_.select(0, index)};
  const Tensor out = out_.data().select(0, 0);
  if (scope == Scope::experts) {
    block.experts.forward(x, routing, out, workspace_, launch);
  } else if (scope == Scope::unreduced) {
    block.experts.unreduced(x, routing, {unreduced_[0], unreduced_[1], unreduced_[2]}, workspace_, launch);
  } else {
    BlockInput input{.x = x_.data().select(0, index)};
    if (quantized_) input.quantized = std::get<Quantized>(x);
    block.forward(input, out, workspace_, launch);
  }
}

Replay Trial::record(Scope scope, const Launch& launch) const {
  if (device_.is_cuda()) {  // an eager call loads the kernels, and fails with a clearer message than a capture
    enqueue(0, scope, launch);
    synchronize(device_, timing_stream(device_));
  }
  return {device_, [this, scope, launch] {
            for (int index = 0; index < calls(); ++index) enqueue(index, scope, launch);
          }};
}

Work Trial::work(Scope scope) const {
  const std::vector<std::int32_t> ids = download<std::int32_t>(ids_);
  const std::size_t ids_per_call = ids.size() / calls();
  double chosen = 0;
  double rows = 0;
  for (std::size_t first = 0; first < ids.size(); first += ids_per_call) {
    std::vector<int> load(model_.experts);
    for (const std::int32_t id : std::span(ids).subspan(first, ids_per_call)) ++load.at(id);
    load.resize(model_.local_experts());
    chosen += static_cast<double>(std::ssize(load) - std::ranges::count(load, 0)) / calls();
    rows += std::accumulate(load.begin(), load.end(), 0.0) / calls();
  }
  const double row_bytes = out_.bytes_per_matrix() / case_.tokens;
  Work work{chosen * layer(0).routed.bytes_per_expert() + (quantized_ ? *quantized_ : x_).bytes_per_matrix() +
                (scope == Scope::unreduced ? rows : case_.tokens) * row_bytes,
            rows * layer(0).routed.operations_per_row()};
  if (scope == Scope::block) {
    const Work beside = layer(0).work_beside_experts(case_.tokens);
    work.bytes += beside.bytes + (quantized_ ? x_.bytes_per_matrix() : 0);
    work.operations += beside.operations;
  }
  return work;
}

std::vector<float> Trial::replay_for_checksums(const Replay& replay) const {
  fill_bytes(out_.data(), 0xFF, timing_stream(device_));
  replay.run();
  if (case_.scope == Scope::unreduced)
    finalize({unreduced_[0], unreduced_[1], unreduced_[2]}, out_.data().select(0, 0));
  const Buffer weights = Buffer::allocate(DType::fp32, device_, {1, model_.hidden});
  fill(weights, Distribution::spread, 1);
  return download<float>(out_.multiply(std::vector{0}, weights));
}

double Trial::worst_row_error(std::span<const std::int32_t> rows) const {
  const int last = calls() - 1;
  const std::vector<float> got = download<float>(out_.gather(0, rows));
  std::vector<float> wanted(got.size());
  layer(last).routed.add_reference((quantized_ ? *quantized_ : x_).gather(last, rows),
                                   download_rows<std::int32_t>(ids_.select(0, last), rows),
                                   download_rows<float>(gates_.select(0, last), rows), wanted);
  if (case_.scope == Scope::block) layer(last).add_shared_reference(x_.gather(last, rows), wanted);
  return bench::worst_row_error(got, wanted, model_.hidden);
}

}  // namespace moesaic::bench
