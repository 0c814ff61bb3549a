#include "moesaic/experts.hpp"

#include <atomic>
#include <limits>
#include <utility>

#include "base/cuda.hpp"
#include "core/backend.hpp"
#include "core/calls.hpp"

namespace moesaic {
namespace {

Buffer allocate_storage(const ExpertsSpec& spec, Device device, Stream stream) {
  require_supported(device);
  const auto slot_bytes = static_cast<std::int64_t>(spec.slot_bytes(device.kind));
  Buffer storage = Buffer::allocate(DType::u8, device, {spec.experts, slot_bytes});
  fill_bytes(storage, 0, stream);  // the gaps too, since whole slots travel between ranks
  return storage;
}

/// Checks all but the output.
ExpertsCall routed_call(const Experts& layer, const Input& x, const Routing& routing, const Workspace& workspace,
                        const Launch& launch) {
  const std::int64_t tokens = check_input(x, layer);
  const int top_k = check_routing(routing, tokens, layer.device());
  if (routing.expert_map && layer.spec().total_experts > 0) {
    expect_shape("expert_map", *routing.expert_map, {layer.spec().total_experts});
  }
  check_workspace(workspace, scratch_bytes(layer.spec(), layer.device().kind, tokens, top_k), layer.device());
  check_launch(launch, layer.spec());

  ExpertsCall call = start_call(layer, x, workspace, launch);
  call.top_k = top_k;
  call.ids = routing.ids;
  call.gates = routing.gates;
  call.packed_ids = routing.packed;
  call.expert_map = routing.expert_map;
  return call;
}

void run_in_chunks(const ExpertsCall& call) {
  const DeviceGuard guard(call.storage.device);
  for_each_chunk(rows_of(call.x).shape[0], call.top_k, [&](std::int64_t first, int count) {
    ExpertsCall chunk = part_of(call, first, count);
    if (chunk.unreduced) chunk.first_row = static_cast<std::int32_t>(call.spec.unreduced_rows(first, call.top_k));
    run_chunk(chunk);
  });
}

void check_choices(const Unreduced& parts, std::int64_t tokens, std::int64_t top_k, Device device) {
  expect_array("the unreduced gates", parts.gates, DType::fp32, {tokens, top_k}, device);
  expect_array("the unreduced index", parts.index, DType::i32, {tokens, top_k}, device);
}

}  // namespace

Buffer allocate_status_word(Device device) {
  std::shared_ptr<void> word =
      device.is_cuda() ? allocate_pinned(sizeof(std::int32_t)) : allocate_bytes(device, sizeof(std::int32_t));
  *static_cast<std::int32_t*>(word.get()) = 0;
  return {Tensor::of(word.get(), DType::i32, Device::cpu(), {1}), word};
}

Experts::Experts(const ExpertWeights& weights, const ExpertsOptions& options, Stream stream)
    : Experts(ExpertsSpec::of(weights, options), options.activation, weights.up.data.device, stream) {
  reload(weights, {}, stream);
}

Experts::Experts(const ExpertsSpec& spec, const Activation& activation, Device device, Stream stream)
    : spec_(spec), storage_(allocate_storage(spec, device, stream)), status_word_(allocate_status_word(device)) {
  prepare(spec_, device);
  set_activation(activation, stream);
}

Experts::Experts(const ExpertsSpec& spec, Buffer storage, std::optional<Buffer> status_word)
    : spec_(spec), storage_(std::move(storage)), status_word_(std::move(status_word)) {
  expect_array("storage", storage_, DType::u8,
               {spec.experts, static_cast<std::int64_t>(spec.slot_bytes(device().kind))}, device());
  expect_aligned("storage", storage_, backend_for(device().kind).storage_alignment);
  if (status_word_) {
    expect_dtype("status_word", *status_word_, {DType::i32});
    require(status_word_->count() == 1, "status_word has {} values, but must have 1", status_word_->count());
    expect_device("status_word", *status_word_, Device::cpu());
  }
  prepare(spec_, device());
}

void Experts::forward(const Input& x, const Routing& routing, const Tensor& out, const Workspace& workspace,
                      const Launch& launch) const {
  ExpertsCall call = routed_call(*this, x, routing, workspace, launch);
  check_rows("out", out, routing.ids.shape[0], spec_.hidden, device());
  check_in_place(out, x);
  call.out = out;
  run_in_chunks(call);
}

void Experts::unreduced(const Input& x, const Routing& routing, const Unreduced& out, const Workspace& workspace,
                        const Launch& launch) const {
  ExpertsCall call = routed_call(*this, x, routing, workspace, launch);
  const std::int64_t tokens = routing.ids.shape[0];
  const std::int64_t rows = spec_.unreduced_rows(tokens, call.top_k);
  constexpr std::int32_t kMaxRows = std::numeric_limits<std::int32_t>::max();
  require(rows <= kMaxRows, "{} tokens give {} unreduced rows, but the limit is {}", tokens, rows, kMaxRows);
  check_rows("rows", out.rows, rows, spec_.hidden, device());
  check_choices(out, tokens, call.top_k, device());
  expect_disjoint("rows", out.rows, "x", rows_of(x));
  for (const Tensor& written : {out.gates, out.index}) {
    if (routing.ids.strides[1] == 1) expect_disjoint("the unreduced output", written, "ids", routing.ids);
    if (routing.gates && routing.gates->strides[1] == 1)
      expect_disjoint("the unreduced output", written, "gates", *routing.gates);
  }
  call.unreduced = out;
  run_in_chunks(call);
}

std::size_t Experts::workspace_bytes(std::int64_t max_tokens, int top_k) const {
  return spec_.workspace_bytes(device().kind, max_tokens, top_k);
}

Status Experts::status() const {
  if (!status_word_) return {};
  return {.bad_ids = std::atomic_ref(*static_cast<std::int32_t*>(status_word_->data)).exchange(0) != 0};
}

void finalize(const Unreduced& parts, const Tensor& out, const Launch& launch) {
  const Device device = parts.rows.device;
  require_supported(device);
  check_rows("rows", parts.rows, kAnySize, kAnySize, device);
  const std::int64_t hidden = parts.rows.shape[1];
  expect_width("hidden", hidden);
  expect_shape("the unreduced index", parts.index, {kAnySize, kAnySize});
  const std::int64_t tokens = parts.index.shape[0];
  expect_top_k(parts.index.shape[1]);
  check_choices(parts, tokens, parts.index.shape[1], device);
  check_rows("out", out, tokens, hidden, device);
  expect_dtype("out", out, {parts.rows.dtype});
  expect_disjoint("out", out, "rows", parts.rows);

  const DeviceGuard guard(device);
  for_each_chunk(tokens, static_cast<int>(parts.index.shape[1]), [&](std::int64_t first, int count) {
    const Unreduced chunk{parts.rows, parts.gates.slice(0, first, count), parts.index.slice(0, first, count)};
    backend_for(device.kind).finalize(chunk, out.slice(0, first, count), launch);
  });
}

}  // namespace moesaic
