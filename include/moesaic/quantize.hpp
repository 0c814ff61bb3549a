#pragma once

#include <optional>

#include "moesaic/experts.hpp"

/// Quantising and sharding, on either device. Each operation comes in three forms:
///  - `..._layout` checks the arguments and describes the result: row-major tensors whose `data` is null;
///  - one writes into the caller's contiguous tensors of those types and shapes, and allocates nothing;
///  - one allocates its result.
namespace moesaic {

struct QuantizeOptions {
  /// Inputs that share a scale. int4: 32, 64 or 128 (the default). nvfp4: 16 (the default) or 32.
  std::optional<int> group{};
  bool zero_points = false;          ///< int4
  bool power_of_two_scales = false;  ///< fp8_block: E8M0 scales in place of float32
};

/// `weights` is bf16, fp16 or float32 [E, outputs, inputs], with any strides. MX scales are uint8. int4 scales are
/// fp16 for fp16 weights, else bf16.
Weights quantized_layout(const Tensor& weights, Format format, const QuantizeOptions& options = {});
void quantize(const Tensor& weights, const Weights& out, const QuantizeOptions& options = {}, Stream stream = nullptr);
Owned<Weights> quantize(const Tensor& weights, Format format, const QuantizeOptions& options = {},
                        Stream stream = nullptr);

struct QuantizeInputOptions {
  bool power_of_two_scales = false;  ///< fp8_block: E8M0 scales in place of float32
  /// A calibrated scale for fp8_tensor, or global scale for nvfp4. If absent, it comes from the whole batch.
  std::optional<float> static_scale{};
  /// One int32 on the device. Rows from there on are padding: they count as zeros, whatever they hold.
  std::optional<Tensor> token_count{};
};

/// `x` is bf16, fp16 or float32 [T, H], with any strides. A single scale has the shape [1]. MX scales are uint8.
Quantized quantized_layout(const Tensor& x, InputFormat format, const QuantizeInputOptions& options = {});
void quantize(const Tensor& x, const Quantized& out, const QuantizeInputOptions& options = {}, Stream stream = nullptr);
Owned<Quantized> quantize(const Tensor& x, InputFormat format, const QuantizeInputOptions& options = {},
                          Stream stream = nullptr);

/// One of `ranks` tensor-parallel parts of every expert's width.
struct Shard {
  int rank = 0;
  int ranks = 1;
};

/// All ranks get the same width: a multiple of 32 and of the scale block, made up with channels that add zero. The
/// ranks' outputs sum to the whole layer's, so only rank 0 has the down bias.
int sharded_width(const ExpertsSpec& spec, int ranks);
ExpertWeights sharded_layout(const ExpertWeights& weights, Shard part);
void shard(const ExpertWeights& weights, Shard part, const ExpertWeights& out, Stream stream = nullptr);
OwnedWeights shard(const ExpertWeights& weights, Shard part, Stream stream = nullptr);

}  // namespace moesaic
