#pragma once

#include <cstdint>

#include "formats/activation.hpp"
#include "formats/elements.hpp"

namespace moesaic::routing {

/// A dense row of floating-point numbers.
struct Row {
  const char* data;
  DType dtype;

  static MOESAIC_SHARED Row of(const Tensor& matrix, std::int64_t index) {
    const auto element = static_cast<std::int64_t>(size_of(matrix.dtype));
    return {static_cast<const char*>(matrix.data) + index * matrix.strides[0] * element, matrix.dtype};
  }
};

/// The router's GEMM, checked. Its outputs are the logits and then, as one more, the shared expert's gate. Matrices
/// have dense, 16-byte aligned rows, and a tensor that is absent has null data.
struct LogitsCall {
  int tokens = 0;
  int hidden = 0;
  int experts = 0;  ///< 0 where only the shared gate is wanted
  Tensor x{};
  Tensor weight{};
  Tensor bias{};
  Tensor shared_gate{};
  float* logits = nullptr;        ///< [tokens, experts]
  float* shared_gates = nullptr;  ///< [tokens]

  [[nodiscard]] MOESAIC_SHARED bool has_shared_gate() const { return shared_gate.data != nullptr; }
  [[nodiscard]] MOESAIC_SHARED int outputs() const { return experts + (has_shared_gate() ? 1 : 0); }

  [[nodiscard]] MOESAIC_SHARED Row weights_of(int output) const {
    return output < experts ? Row::of(weight, output) : Row::of(shared_gate, 0);
  }

  [[nodiscard]] MOESAIC_SHARED float bias_of(int output) const {
    return bias.data != nullptr && output < experts ? load_float(bias.data, bias.dtype, output * bias.strides[0])
                                                    : 0.0F;
  }

  /// `value` includes the bias.
  MOESAIC_SHARED void store(std::int64_t token, int output, float value) const {
    if (output < experts) {
      logits[token * experts + output] = value;
    } else {
      shared_gates[token] = sigmoid(value);
    }
  }
};

}  // namespace moesaic::routing
