#pragma once

#include <cstdint>
#include <optional>

#include "backend/experts_call.hpp"
#include "formats/elements.hpp"
#include "hopper/tasks.hpp"
#include "moesaic/tensor.hpp"
#include "peer/link.cuh"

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

/// Routing by place: each expert has `capacity` rows, of which the first few are real.
struct RowCounts : BatchCounts {
  Divisor by_capacity;

  static RowCounts of(const BatchCounts& batches) { return {batches, Divisor::of(batches.capacity)}; }

  __device__ explicit operator bool() const { return counts != nullptr; }

  [[nodiscard]] __device__ int expert_of(int token) const {
    const int expert = token / by_capacity;
    return token - expert * capacity < counts[expert] ? expert : -1;
  }

  [[nodiscard]] __device__ Strided scales_for(int token, Strided scales) const {
    scales.data = static_cast<const std::byte*>(scales.data) + token / by_capacity * scale_gap;
    return scales;
  }
};

/// Routing that the ranks send while the kernel runs.
struct Inbox : peer::Delivery {
  Divisor ranks;

  [[nodiscard]] __device__ Choice wait_for_choice(int pair, int row, std::uint64_t call) const {
    const int token = row / ranks;
    const int sender = row - token * ranks.value;
    Choice choice{-1, 0.0F};
    peer::wait(link, 1, [&] {
      const peer::Letter greeting = peer::greeting_of(link, call, sender);
      const peer::Letter letter = peer::read((call % 2 == 0 ? choices[0] : choices[1]) + pair);
      const bool absent = first_token + token >= greeting.number || greeting.bits != link.signature;
      const bool known = greeting.call == call && (absent || letter.call == call);
      choice = {known && !absent ? letter.number : -1, __uint_as_float(letter.bits)};
      return known ? peer::kNobody : sender;
    });
    return choice;
  }
};

/// The caller's routing in all its forms. A pair is one token's one choice: token · per_token + choice.
struct Choices {
  enum class Source : std::uint8_t { ids, batches, inbox };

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
  Source source;
  RowCounts batches;
  Inbox inbox;

  /// Then each row of Y goes to the home of its pair.
  [[nodiscard]] __device__ bool scatters() const { return __builtin_expect(source != Source::ids, 0); }
  [[nodiscard]] __device__ bool is_delivered() const { return __builtin_expect(source == Source::inbox, 0); }

  /// For all threads of a kernel, at its start. Lets the next kernel start unless that is for `later`, and returns the
  /// number of a delivery's call.
  template <bool kMayScatter = true>
  [[nodiscard]] __device__ std::uint64_t begin_kernel(bool later = false) const {
    const std::uint64_t call = kMayScatter && is_delivered() ? peer::join_call(inbox.link) : 0;
    if (!later && !(kMayScatter && is_delivered() && inbox.shares_gpu)) ptx::allow_next_kernel();
    return call;
  }

  /// For all threads, before they touch global memory. The `first` kernel after a sender runs while its rows travel.
  template <bool kMayScatter = true>
  __device__ void wait_for_turn(std::uint64_t call, bool first) const {
    if (kMayScatter && is_delivered() && first && inbox.follows_sender)
      return peer::wait_for_own_greeting(inbox.link, call);
    ptx::wait_for_previous_kernel();
  }

  /// A fused shared expert comes after the others.
  [[nodiscard]] __host__ __device__ int buckets() const { return experts + per_token.value - top_k; }

  /// The whole warp calls this.
  template <bool kMayScatter = true>
  [[nodiscard]] __device__ Choice at(int pair, std::uint64_t call) const {
    const int token = pair / per_token;
    if (kMayScatter && scatters())
      return is_delivered() ? inbox.wait_for_choice(pair, token, call) : Choice{batches.expert_of(token), 1.0F};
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
