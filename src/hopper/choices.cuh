#pragma once

#include <cstdint>
#include <optional>

#include "formats/elements.hpp"
#include "hopper/tasks.hpp"
#include "moesaic/tensor.hpp"

namespace moesaic::hopper {

/// A tensor of up to two dimensions with any strides, as a kernel argument.
struct Strided {
  const void* data = nullptr;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;
  DType dtype = DType::fp32;

  static Strided of(const std::optional<Tensor>& tensor) {
    if (!tensor) return {};
    const auto stride = [&](int dim) {
      return dim < tensor->rank && tensor->shape[dim] > 1 ? tensor->strides[dim] : 0;
    };
    return {tensor->data, stride(0), stride(1), tensor->dtype};
  }

  __device__ explicit operator bool() const { return data != nullptr; }

  [[nodiscard]] __device__ float real(int row, int column = 0) const {
    return load_float(data, dtype, row * row_stride + column * column_stride);
  }

  template <class T>
  [[nodiscard]] __device__ T at(int row, int column) const {
    return static_cast<const T*>(data)[row * row_stride + column * column_stride];
  }

  [[nodiscard]] __device__ std::int64_t integer(int row, int column = 0) const {
    return dtype == DType::i64 ? at<std::int64_t>(row, column) : at<std::int32_t>(row, column);
  }
};

/// An expert's slot here, or -1, and its gate.
struct Choice {
  int expert;
  float gate;
};

/// The caller's routing in all its forms. A pair is one token's one choice: token · per_token + choice.
struct Choices {
  Strided ids;
  Strided gates;
  const float* shared_gates;
  Strided expert_map;
  std::int64_t map_size;
  const std::int32_t* token_count;
  std::int64_t first_token;
  std::int32_t* status;
  int pairs;
  int top_k;
  Divisor per_token;  ///< top_k, or one more with a fused shared expert
  int experts;
  int first_expert;
  int total_experts;
  bool packed;

  /// A fused shared expert comes after the others.
  [[nodiscard]] __host__ __device__ int buckets() const { return experts + per_token.value - top_k; }

  [[nodiscard]] __device__ Choice at(int pair) const {
    const int token = pair / per_token;
    const int column = pair - token * per_token.value;
    // In this order the loads overlap, since none is used before the last is issued.
    const std::int32_t real_tokens = token_count != nullptr ? *token_count : 0;
    float gate = 1.0F;
    std::int64_t id = first_expert;
    if (column == top_k) {
      gate = shared_gate(token);
    } else {
      if (gates) gate = gates.dtype == DType::fp32 ? gates.at<float>(token, column) : gates.real(token, column);
      if (ids) id = ids.integer(token, column);
    }
    if (packed && column < top_k) {
      gate = from_bf16(static_cast<std::uint16_t>(id));
      id >>= 16;
    }
    if (token_count != nullptr && first_token + token >= real_tokens) return {-1, gate};
    return {column == top_k ? experts : slot_of(id), gate};
  }

  [[nodiscard]] __device__ float shared_gate(int token) const {
    return shared_gates != nullptr ? shared_gates[token] : 1.0F;
  }

  [[nodiscard]] __device__ int slot_of(std::int64_t id) const {
    if (status != nullptr && total_experts > 0 && (id < -1 || id > total_experts)) *status = 1;
    if (id < 0) return -1;
    const std::int64_t slot =
        expert_map ? (id < map_size ? expert_map.integer(static_cast<int>(id)) : -1) : id - first_expert;
    return slot >= 0 && slot < experts ? static_cast<int>(slot) : -1;
  }
};

}  // namespace moesaic::hopper
