#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "moesaic/tensor.hpp"

namespace moesaic {

enum class Format : std::uint8_t { bf16, fp16, fp8_tensor, fp8_channel, fp8_block, mxfp8, mxfp4, nvfp4, int4 };

/// The type in which activations meet the weights.
enum class Math : std::uint8_t { bf16, fp16, fp8 };

std::string_view name_of(Format format);
std::string_view name_of(Math math);
Format parse_format(std::string_view name);
Math parse_math(std::string_view name);

/// One projection of every expert, as checkpoints store it. Any strides. docs/formats.md gives each format's tensors.
struct Weights {
  Tensor data;  ///< [E, outputs, inputs]; 4-bit formats hold two inputs a byte, the even one low
  Format format = Format::bf16;
  std::optional<Tensor> scale{};
  std::optional<Tensor> global_scale{};  ///< nvfp4: float32 [E]
  std::optional<Tensor> zero_point{};    ///< int4: uint8, shaped as `scale`; 8 if absent
  std::optional<Tensor> bias{};          ///< [E, outputs]
  /// float32, any shape: static FP8 scales of the input, of which the largest is used. 16-bit math does not need them.
  std::optional<Tensor> input_scale{};
};

struct ExpertWeights {
  std::optional<Weights> gate;  ///< absent if the activation is not gated
  Weights up;
  Weights down;
};

/// Views together with the memory behind them.
template <class Views>
struct Owned : Views {
  std::vector<Buffer> buffers{};  ///< one for each tensor, at the same address
};

using OwnedWeights = Owned<ExpertWeights>;

/// How activations that are already quantised are stored.
enum class InputFormat : std::uint8_t {
  fp8_tensor,  ///< E4M3 [T, H], one float32 scale
  fp8_token,   ///< E4M3 [T, H], float32 [T]
  fp8_block,   ///< E4M3 [T, H], float32 or E8M0 [T, ceil(H/128)]
  mxfp8,       ///< E4M3 [T, H], E8M0 [T, H/32]
  nvfp4,       ///< uint8 [T, H/2], E4M3 [T, H/16], and one float32 global scale
};

std::string_view name_of(InputFormat format);
InputFormat parse_input_format(std::string_view name);

/// Stands in for x. Scales may have any strides.
struct Quantized {
  Tensor data;
  Tensor scale;
  InputFormat format = InputFormat::fp8_block;
  std::optional<Tensor> global_scale{};
};

}  // namespace moesaic
