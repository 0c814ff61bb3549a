#include "checkpoint/families.hpp"

namespace moesaic::checkpoint {
namespace {

constexpr TensorNames kWithSelectionBias{.selection_bias = "gate.e_score_correction_bias"};

constexpr SharedRule kQwenShared{.name = "shared_expert",
                                 .size = {.key = "shared_expert_intermediate_size"},
                                 .counts_experts = false,
                                 .gate = "shared_expert_gate.weight"};

constexpr SharedRule shared_experts(int count) {
  return {.name = "shared_experts", .size = {count, "n_shared_experts"}, .counts_experts = true};
}

constexpr RoutingRule softmax_routing(bool renormalize) { return {.renormalize = {renormalize, "norm_topk_prob"}}; }

constexpr RoutingRule deepseek_v3_routing(int groups, int keep, float scale) {
  return {.score = {Score::sigmoid},
          .renormalize = {true, "norm_topk_prob"},
          .scale = {scale, "routed_scaling_factor"},
          .groups = Groups{.count = groups, .keep = keep, .rank_by = 2}};
}

}  // namespace

// Defaults are those of transformers' configuration classes.
const std::vector<Family>& families() {
  static const std::vector<Family> table{
      {.name = "Mixtral",
       .model_types = {"mixtral"},
       .width_key = "intermediate_size",
       .tensors = {.block = "block_sparse_moe.", .split = kNumberedProjections}},

      {.name = "OLMoE", .model_types = {"olmoe"}, .width_key = "intermediate_size", .routing = softmax_routing(false)},

      {.name = "Qwen2-MoE",
       .model_types = {"qwen2_moe"},
       .width_key = "moe_intermediate_size",
       .layers = MoeLayers::sparse_step,
       .routing = softmax_routing(false),
       .shared = kQwenShared},

      {.name = "Qwen3-MoE",
       .model_types = {"qwen3_moe"},
       .width_key = "moe_intermediate_size",
       .layers = MoeLayers::sparse_step,
       .routing = softmax_routing(false)},

      {.name = "Qwen3-Next",
       .model_types = {"qwen3_next"},
       .width_key = "moe_intermediate_size",
       .layers = MoeLayers::sparse_step,
       .routing = softmax_routing(true),
       .shared = kQwenShared},

      {.name = "Qwen3.5",
       .model_types = {"qwen3_5_moe", "qwen3_5_moe_text"},
       .width_key = "moe_intermediate_size",
       .shared = kQwenShared},

      {.name = "DeepSeek-V2",
       .model_types = {"deepseek_v2"},
       .width_key = "moe_intermediate_size",
       .layers = MoeLayers::after_dense,
       .routing = {.renormalize = {false},
                   .scale = {1.0F, "routed_scaling_factor"},
                   .groups = Groups{.rank_by = 1},
                   .method_key = "topk_method"},
       .shared = shared_experts(2)},

      {.name = "DeepSeek-V3",
       .model_types = {"deepseek_v3", "deepseek_v32"},
       .width_key = "moe_intermediate_size",
       .layers = MoeLayers::after_dense,
       .dense_layers = 3,
       .routing = deepseek_v3_routing(8, 4, 2.5F),
       .tensors = kWithSelectionBias,
       .shared = shared_experts(1)},

      {.name = "Kimi K2",
       .model_types = {"kimi_k2"},
       .width_key = "moe_intermediate_size",
       .layers = MoeLayers::after_dense,
       .dense_layers = 1,
       .routing = deepseek_v3_routing(1, 1, 2.827F),
       .tensors = kWithSelectionBias,
       .shared = shared_experts(1)},

      {.name = "GLM-4.5",
       .model_types = {"glm4_moe"},
       .width_key = "moe_intermediate_size",
       .layers = MoeLayers::after_dense,
       .dense_layers = 1,
       .routing = deepseek_v3_routing(1, 1, 1.0F),
       .tensors = kWithSelectionBias,
       .shared = shared_experts(1)},

      {.name = "DeepSeek-V4",
       .model_types = {"deepseek_v4"},
       .width_key = "moe_intermediate_size",
       .routing = {.score = {Score::sqrt_softplus, "scoring_func"},
                   .scale = {1.5F, "routed_scaling_factor"},
                   .hash_layers = {3, "num_hash_layers"}},
       .activation = {.limit = Setting<float>{10.0F, "swiglu_limit"}},
       .tensors = {.block = "ffn.", .selection_bias = "gate.bias", .split = kNumberedProjections},
       .shared = SharedRule{.name = "shared_experts", .size = {1}, .counts_experts = true}},

      {.name = "gpt-oss",
       .model_types = {"gpt_oss"},
       .width_key = "intermediate_size",
       .activation = {.key = "", .alpha = 1.702F, .beta = 1.0F, .limit = Setting<float>{7.0F, "swiglu_limit"}},
       .tensors = {.router = "router.weight",
                   .logit_bias = "router.bias",
                   .fused = {.transposed = true, .interleaved = true, .biases = true}}},

      {.name = "Llama 4",
       .model_types = {"llama4", "llama4_text"},
       .width_key = "intermediate_size",
       .layers = MoeLayers::interleaved,
       .routing = {.score = {Score::sigmoid}, .renormalize = {false}, .gates_on_input = true},
       .tensors = {.block = "feed_forward.", .router = "router.weight", .fused = {.transposed = true}},
       .shared = SharedRule{.name = "shared_expert", .size = {1}, .counts_experts = true}},

      {.name = "Granite-MoE",
       .model_types = {"granitemoe", "granitemoeshared", "granitemoehybrid"},
       .width_key = "intermediate_size",
       .tensors = {.block = "block_sparse_moe.",
                   .router = "router.layer.weight",
                   .fused = {.gate_up = "input_linear", .down = "output_linear"}},
       .shared = SharedRule{.name = "shared_mlp",
                            .size = {0, "shared_intermediate_size"},
                            .counts_experts = false,
                            .fused = FusedNames{"shared_mlp.input_linear", "shared_mlp.output_linear"}}},

      {.name = "MiniMax-M2",
       .model_types = {"minimax_m2"},
       .width_key = "intermediate_size",
       .routing = {.score = {Score::sigmoid}},
       .tensors = {.block = "block_sparse_moe.",
                   .selection_bias = "e_score_correction_bias",
                   .split = kNumberedProjections}},

      {.name = "Nemotron-H",
       .model_types = {"nemotron_h"},
       .width_key = "moe_intermediate_size",
       .layers = MoeLayers::by_pattern,
       .routing = deepseek_v3_routing(1, 1, 1.0F),
       .activation = {.key = "mlp_hidden_act", .fallback = "relu2", .gated = false},
       .tensors = {.block = "mixer.",
                   .selection_bias = "gate.e_score_correction_bias",
                   .fused = {.gate_up = "experts.up_proj"}},
       .shared = SharedRule{.name = "shared_experts",
                            .size = {.key = "moe_shared_expert_intermediate_size"},
                            .counts_experts = false},
       .unsupported_key = "moe_latent_size"},
  };
  return table;
}

}  // namespace moesaic::checkpoint
