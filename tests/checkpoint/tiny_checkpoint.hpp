#pragma once

#include <fmt/format.h>

#include <map>
#include <string>
#include <vector>

#include "cli/scratch_folder.hpp"
#include "moesaic/checkpoint.hpp"
#include "moesaic/safetensors.hpp"
#include "support/tensors.hpp"

namespace moesaic::test {

/// A Qwen3-MoE checkpoint of a dense layer and two MoE layers, for tests to alter before they save it.
struct TinyCheckpoint {
  static constexpr int kExperts = 4;
  static constexpr int kHidden = 64;
  static constexpr int kWidth = 32;

  ScratchFolder folder;
  /// Values are JSON.
  std::map<std::string, std::string> config{
      {"model_type", R"("qwen3_moe")"}, {"num_hidden_layers", "3"}, {"mlp_only_layers", "[0]"},  {"hidden_size", "64"},
      {"moe_intermediate_size", "32"},  {"num_experts", "4"},       {"num_experts_per_tok", "2"}};
  std::map<std::string, Buffer> tensors;

  TinyCheckpoint() {
    for (const int layer : {1, 2}) {
      tensors[fmt::format("model.layers.{}.mlp.gate.weight", layer)] = filled(1, DType::bf16, {kExperts, kHidden});
    }
    set_part("weight", [](int outputs, int inputs) { return Random(outputs).normal(DType::bf16, {outputs, inputs}); });
  }

  /// Of layer 1: name(2, "up_proj.weight").
  static std::string name(int expert, std::string_view tail, int layer = 1) {
    return fmt::format("model.layers.{}.mlp.experts.{}.{}", layer, expert, tail);
  }

  /// Gives every projection the tensor `make(outputs, inputs)`.
  template <class Maker>
  void set_part(std::string_view part, const Maker& make) {
    for (const int layer : {1, 2}) {
      for (int expert = 0; expert < kExperts; ++expert) {
        tensors[name(expert, fmt::format("gate_proj.{}", part), layer)] = make(kWidth, kHidden);
        tensors[name(expert, fmt::format("up_proj.{}", part), layer)] = make(kWidth, kHidden);
        tensors[name(expert, fmt::format("down_proj.{}", part), layer)] = make(kHidden, kWidth);
      }
    }
  }

  void set_constant(std::string_view part, float value, DType dtype, int inputs_per_element) {
    set_part(part,
             [=](int outputs, int inputs) { return filled(value, dtype, {outputs, inputs / inputs_per_element}); });
  }

  void set_scalar(std::string_view part, float value) {
    set_part(part, [=](int, int) { return filled(value, DType::fp32, {}); });
  }

  static std::string object_of(const std::map<std::string, std::string>& members) {
    std::vector<std::string> lines;
    for (const auto& [key, value] : members) lines.push_back(fmt::format(R"("{}": {})", key, value));
    return fmt::format("{{{}}}", fmt::join(lines, ",\r\n"));
  }

  /// Writes config.json alone.
  [[nodiscard]] Checkpoint bare() const {
    write_file(folder / "config.json", object_of(config));
    return Checkpoint(folder / "config.json");
  }

  /// One shard a layer, "1.safetensors" and "2.safetensors", and their index.
  Checkpoint saved() const {
    write_file(folder / "config.json", object_of(config));
    std::map<std::string, std::vector<NamedTensor>> shards;
    std::map<std::string, std::string> index;
    for (const auto& [key, tensor] : tensors) {
      const std::string shard = key.find("layers.1.") == std::string::npos ? "2.safetensors" : "1.safetensors";
      shards[shard].push_back({key, tensor});
      index[key] = fmt::format(R"("{}")", shard);
    }
    for (const auto& [shard, contents] : shards) write_safetensors(folder / shard, contents);
    write_file(folder / "model.safetensors.index.json", object_of({{"weight_map", object_of(index)}}));
    return Checkpoint(folder.path());
  }
};

}  // namespace moesaic::test
