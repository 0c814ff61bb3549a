#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "moesaic/router.hpp"

/// The model families, as data. To add one, add a row in families.cpp.
namespace moesaic::checkpoint {

/// A parameter that config.json may set under `key`. With no key, it is fixed.
template <class T>
struct Setting {
  std::optional<T> fallback{};  ///< the key is required without one
  std::string_view key{};
};

struct RoutingRule {
  Setting<Score> score{Score::softmax};
  Setting<bool> renormalize{true};
  Setting<float> scale{1.0F};
  /// The defaults of `n_group` and `topk_group`. Absent where those keys mean nothing.
  std::optional<Groups> groups{};
  std::string_view method_key{};  ///< if given, there are groups only where it says "group_limited_greedy"
  Setting<int> hash_layers{0};
  bool gates_on_input = false;
};

struct ActivationRule {
  std::string_view key = "hidden_act";
  std::string_view fallback = "silu";
  bool gated = true;
  std::optional<float> alpha{};
  std::optional<float> beta{};
  std::optional<Setting<float>> limit{};
};

enum class MoeLayers : std::uint8_t {
  all,
  after_dense,  ///< from `first_k_dense_replace` on
  sparse_step,  ///< `decoder_sparse_step` and `mlp_only_layers`
  interleaved,  ///< `moe_layers` or `interleave_moe_layer_step`
  by_pattern,   ///< `layers_block_type` or `hybrid_override_pattern`
};

struct ProjectionNames {
  std::string_view gate = "gate_proj";
  std::string_view up = "up_proj";
  std::string_view down = "down_proj";
};

inline constexpr ProjectionNames kNumberedProjections{.gate = "w1", .up = "w3", .down = "w2"};

/// Tensors that hold gate and up together. Those of the routed experts also hold all experts.
struct FusedNames {
  std::string_view gate_up = "experts.gate_up_proj";
  std::string_view down = "experts.down_proj";
  bool transposed = false;   ///< [inputs, outputs]
  bool interleaved = false;  ///< gate at even outputs and up at odd ones; otherwise gate comes first
  bool biases = false;       ///< must be there; in any family, those that are there are applied
};

/// Tensor names on the hub, within the block. A checkpoint may use the split form or the fused one.
struct TensorNames {
  std::string_view block = "mlp.";
  std::string_view router = "gate.weight";
  std::string_view selection_bias{};
  std::string_view logit_bias{};
  ProjectionNames split{};
  FusedNames fused{};
};

struct SharedRule {
  std::string_view name;
  Setting<int> size;        ///< 0 means that there is no shared expert
  bool counts_experts;      ///< `size` is in units of the routed experts' width
  std::string_view gate{};  ///< the tensor of the sigmoid gate
  std::optional<FusedNames> fused{};
};

struct Family {
  std::string_view name;
  std::vector<std::string_view> model_types;
  std::string_view width_key;
  MoeLayers layers = MoeLayers::all;
  int dense_layers = 0;  ///< the default of `first_k_dense_replace`
  RoutingRule routing{};
  ActivationRule activation{};
  TensorNames tensors{};
  std::optional<SharedRule> shared{};
  std::string_view unsupported_key{};  ///< a variant that we do not compute sets this
};

const std::vector<Family>& families();

}  // namespace moesaic::checkpoint
