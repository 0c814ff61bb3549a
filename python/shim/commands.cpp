/// What Python asks for outside a forward pass. Each command converts its arguments, makes one call of the C++ API and
/// converts the result.

#include "commands.hpp"

#include "base/cuda.hpp"
#include "counters.hpp"
#include "descriptions.hpp"
#include "moesaic/checkpoint.hpp"
#include "moesaic/limits.hpp"
#include "moesaic/quantize.hpp"
#include "moesaic/tuning.hpp"
#include "operators.hpp"
#include "parallel.hpp"

namespace moesaic::shim {
namespace {

std::optional<Tensor> optional_tensor(const Argument& from) { return from.optional(&Argument::tensor); }

Device read_device(const Argument& from) {
  const Device device = Device::parse(from.text());
  require_supported(device);
  return device;
}

Math read_math(const Argument& from) { return parse_math(from.text()); }

Weights read_weights(const Argument& from) {
  return {.data = from["data"].tensor(),
          .format = parse_format(from["format"].text()),
          .scale = optional_tensor(from["scale"]),
          .global_scale = optional_tensor(from["global_scale"]),
          .zero_point = optional_tensor(from["zero_point"]),
          .bias = optional_tensor(from["bias"]),
          .input_scale = optional_tensor(from["input_scale"])};
}

ExpertWeights read_expert_weights(const Argument& from) {
  return {from["gate"].optional(read_weights), read_weights(from["up"]), read_weights(from["down"])};
}

/// The parameters come as float32 tensors on the host, because JSON has no infinity.
Activation read_activation(const Argument& from) {
  const auto values = [&](const std::string& name) {
    const Tensor tensor = from[name].tensor();
    expect_dtype(name, tensor, {DType::fp32});
    expect_device(name, tensor, Device::cpu());
    expect_contiguous(name, tensor);
    const auto* first = static_cast<const float*>(tensor.data);
    return std::vector(first, first + tensor.count());
  };
  return {parse_activation(from["kind"].text()), values("alpha"), values("beta"), values("limit")};
}

Experts read_experts(const Argument& from) { return experts_from(from["spec"].text(), from["storage"].tensor()); }

LayerId read_layer(const Argument& from) { return {from["layer"].integer(), from["draft"].flag()}; }

Json write(const Weights& weights, Reply& reply) {
  return {{"data", reply.tensor(weights.data)},
          {"format", name_of(weights.format)},
          {"scale", reply.tensor(weights.scale)},
          {"global_scale", reply.tensor(weights.global_scale)},
          {"zero_point", reply.tensor(weights.zero_point)},
          {"bias", reply.tensor(weights.bias)},
          {"input_scale", reply.tensor(weights.input_scale)}};
}

Json write(const ExpertWeights& weights, Reply& reply) {
  return {{"gate", weights.gate ? write(*weights.gate, reply) : Json()},
          {"up", write(weights.up, reply)},
          {"down", write(weights.down, reply)}};
}

Json write(const Experts& experts, Reply& reply) {
  return {{"spec", describe(experts.spec(), experts.device())}, {"storage", reply.tensor(experts.storage())}};
}

Json write(const Block& block, Reply& reply) {
  return {{"router", describe(block.router)},
          {"bias", reply.tensor(block.router.bias)},
          {"table", reply.tensor(block.router.table)},
          {"experts", write(block.experts, reply)},
          {"router_weight", reply.tensor(block.router_weight)},
          {"router_bias", reply.tensor(block.router_bias)},
          {"shared", block.shared ? write(*block.shared, reply) : Json()},
          {"shared_gate", reply.tensor(block.shared_gate)}};
}

Json pack(const Argument& from, Reply& reply) {
  const ExpertWeights weights = read_expert_weights(from);
  const ExpertsOptions options{.activation = read_activation(from["activation"]),
                               .math = from["math"].optional(read_math),
                               .gates_on_input = from["gates_on_input"].flag(),
                               .first_expert = from["first_expert"].integer(),
                               .total_experts = from["total_experts"].optional(&Argument::integer<int>)};
  return write(Experts(weights, options, current_stream(weights.up.data.device)), reply);
}

/// Storage for `reload` to fill.
Json allocate(const Argument& from, Reply& reply) {
  const ExpertsSpec spec = spec_from(from["spec"].text());
  const Device device = read_device(from["device"]);
  return write(Experts(spec, read_activation(from["activation"]), device, current_stream(device)), reply);
}

/// Does now what a first call would otherwise have to, and clears the status that an earlier layer left at this
/// address.
Json prepare(const Argument& from, Reply& /*reply*/) {
  const Experts experts = read_experts(from);
  std::ignore = experts.status();
  if constexpr (kHasCuda) {
    if (experts.device().is_cuda()) reserve_counters(experts.device());
  }
  return {};
}

Json reload(const Argument& from, Reply& /*reply*/) {
  Experts experts = read_experts(from);
  const auto slots = from["slots"].optional([](const Argument& list) { return list.list(&Argument::integer<int>); });
  require(!slots || !slots->empty(), "slots is empty; leave it out to replace every slot");
  experts.reload(read_expert_weights(from), slots.value_or(std::vector<int>{}), current_stream(experts.device()));
  return {};
}

Json unpack(const Argument& from, Reply& reply) {
  const Experts experts = read_experts(from);
  return write(experts.unpack(current_stream(experts.device())), reply);
}

Json activation(const Argument& from, Reply& reply) {
  const Experts experts = read_experts(from);
  const Activation found = experts.activation(current_stream(experts.device()));
  const auto tensor = [&](const std::vector<float>& values) {
    const Tensor view = Tensor::of(values.data(), DType::fp32, Device::cpu(), {std::ssize(values)});
    return values.empty() ? Json() : reply.tensor(Buffer::copy_of(view, Device::cpu()));
  };
  return {{"kind", name_of(found.kind)},
          {"alpha", tensor(found.alpha)},
          {"beta", tensor(found.beta)},
          {"limit", tensor(found.limit)}};
}

Json status(const Argument& from, Reply& /*reply*/) { return {{"bad_ids", read_experts(from).status().bad_ids}}; }

Json experts_workspace_bytes(const Argument& from, Reply& /*reply*/) {
  const Experts experts = read_experts(from);
  const auto max_tokens = from["max_tokens"].integer<std::int64_t>();
  if (const auto top_k = from["top_k"].optional(&Argument::integer<int>))
    return experts.workspace_bytes(max_tokens, *top_k);
  std::size_t most = 0;
  for (int top_k = 1; top_k <= limits::kMaxTopK; ++top_k)
    most = std::max(most, experts.workspace_bytes(max_tokens, top_k));
  return most;
}

Json workspace(const Argument& from, Reply& reply) {
  const Device device = read_device(from["device"]);
  const Buffer memory = Buffer::allocate(DType::u8, device, {from["nbytes"].integer<std::int64_t>()});
  std::ignore = Workspace(memory, current_stream(device));
  return reply.tensor(memory);
}

Json check_block(const Argument& from, Reply& /*reply*/) {
  read_block(from).check();
  return {};
}

Json block_workspace_bytes(const Argument& from, Reply& /*reply*/) {
  return read_block(from).workspace_bytes(from["max_tokens"].integer<std::int64_t>());
}

Json router(const Argument& from, Reply& /*reply*/) {
  Router result = read_router(from);
  result.bias = borrow(optional_tensor(from["bias"]));
  result.table = borrow(optional_tensor(from["table"]));
  if (const auto method = from["method"].optional(&Argument::text)) {
    result = RoutingMethod::named(*method).router(result);
  }
  // Only a bias tells the number of experts before the first call. Without one, check for the most there can be.
  const int runs = std::clamp(result.groups.value_or(Groups{}).count, 1, limits::kMaxExperts);
  const std::int64_t experts = result.bias ? result.bias->count() : limits::kMaxExperts / runs * runs;
  const auto& any_tensor = result.bias ? result.bias : result.table;
  result.check(experts, any_tensor ? any_tensor->device : Device::cpu());
  return describe(result);
}

Json routing_methods(const Argument& /*from*/, Reply& /*reply*/) {
  Json methods = Json::array();
  for (const RoutingMethod& method : RoutingMethod::all()) {
    methods.push_back({{"name", method.name}, {"gates_on_input", method.gates_on_input}});
  }
  return methods;
}

Json quantize_weights(const Argument& from, Reply& reply) {
  const Tensor weights = from["weights"].tensor();
  const QuantizeOptions options{.group = from["group"].optional(&Argument::integer<int>),
                                .zero_points = from["zero_points"].flag(),
                                .power_of_two_scales = from["power_of_two_scales"].flag()};
  return write(quantize(weights, parse_format(from["format"].text()), options, current_stream(weights.device)), reply);
}

Json shard_weights(const Argument& from, Reply& reply) {
  const ExpertWeights weights = read_expert_weights(from);
  const Shard part{from["rank"].integer(), from["ranks"].integer()};
  return write(shard(weights, part, current_stream(weights.up.data.device)), reply);
}

Json metadata_files(const Argument& /*from*/, Reply& /*reply*/) { return Checkpoint::metadata_files(); }

Json layer_files(const Argument& from, Reply& /*reply*/) {
  return Checkpoint(from["path"].text()).files(read_layer(from));
}

Json load(const Argument& from, Reply& reply) {
  const Device device = read_device(from["device"]);
  const LoadOptions options{
      .device = device, .math = from["math"].optional(read_math), .stream = current_stream(device)};
  const Checkpoint checkpoint(from["path"].text());
  const auto key = from["parallel"].optional(&Argument::text);
  if (!key) return write(checkpoint.load(read_layer(from), options), reply);
  const ParallelBlock loaded = checkpoint.load(read_layer(from), find_parallel(*key), options);
  Json parts = write(loaded.block, reply);
  parts["slots"] = reply.tensor(loaded.slots);
  parts["loads"] = reply.tensor(loaded.loads);
  return parts;
}

Json tune(const Argument& from, Reply& /*reply*/) {
  const AllocatorScope own_memory(allocate_bytes);  // tuning runs on streams that PyTorch's allocator does not know
  const bench::Variant variant{
      .format = from["format"].optional([](const Argument& name) { return parse_format(name.text()); }),
      .math = from["math"].optional(read_math),
      .tp = from["tp"].integer(),
      .ep = from["ep"].integer()};
  const bench::Model model = bench::vary(bench::find_model(from["model"].text()), variant);
  const int max_tokens = from["max_tokens"].optional(&Argument::integer<int>).value_or(limits::kChunkTokens);
  const auto progress = [](int done, int total) {
    fmt::print(stderr, "\rtuning [{:#<{}}{:<{}}]{}", "", done, "", total - done, done == total ? "\n" : "");
  };
  return tuning::describe(tuning::tune(model, read_device(from["device"]), max_tokens, progress));
}

Json saved_tuning(const Argument& /*from*/, Reply& /*reply*/) { return tuning::describe_saved(); }

Json dependent_launch(const Argument& from, Reply& /*reply*/) {
  set_dependent_launch(from["enabled"].flag());
  return {};
}

Json max_sms(const Argument& from, Reply& /*reply*/) {
  set_max_sms(from["count"].optional(&Argument::integer<int>));
  return {};
}

Json constants(const Argument& /*from*/, Reply& /*reply*/) {
  return {{"version", MOESAIC_VERSION},
          {"chunk_tokens", limits::kChunkTokens},
          {"chunk_choices", limits::kChunkChoices},
          {"row_alignment", limits::kRowAlignment}};
}

const Commands kCommands{
    {"activation", activation},
    {"allocate", allocate},
    {"block_workspace_bytes", block_workspace_bytes},
    {"check_block", check_block},
    {"constants", constants},
    {"dependent_launch", dependent_launch},
    {"experts_workspace_bytes", experts_workspace_bytes},
    {"layer_files", layer_files},
    {"load", load},
    {"max_sms", max_sms},
    {"metadata_files", metadata_files},
    {"pack", pack},
    {"prepare", prepare},
    {"quantize", quantize_weights},
    {"reload", reload},
    {"router", router},
    {"routing_methods", routing_methods},
    {"saved_tuning", saved_tuning},
    {"shard", shard_weights},
    {"status", status},
    {"tune", tune},
    {"unpack", unpack},
    {"workspace", workspace},
};

}  // namespace

Block read_block(const Argument& from) {
  return {router_from(from["router"].text(), optional_tensor(from["bias"]), optional_tensor(from["table"])),
          read_experts(from["experts"]),
          borrow(optional_tensor(from["router_weight"])),
          borrow(optional_tensor(from["router_bias"])),
          from["shared"].optional(read_experts),
          borrow(optional_tensor(from["shared_gate"]))};
}

void command(Stack& stack) {
  const TorchString name = stack.string();
  const TorchString text = stack.string();
  const std::vector<TorchTensor> tensors = stack.tensors();

  static const Commands commands = [] {
    Commands all = kCommands;
    for (const Commands* more : {&parallel_commands(), &all_to_all_commands()}) all.insert(more->begin(), more->end());
    return all;
  }();
  const auto found = commands.find(name.text());
  require(found != commands.end(), "unknown command {:?}", name.text());
  const Json arguments = Json::parse(text.text());
  Reply reply;
  const AllocatorScope scope(Reply::allocate);
  const Json result = found->second(Argument(arguments, tensors), reply);
  stack.push(result.dump());
  stack.push(reply.take_tensors());
}

}  // namespace moesaic::shim
