#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "checkpoint/block_tensors.hpp"

/// The types and contents of the small tensors: scales, biases and tables.
namespace moesaic::checkpoint {

constexpr bool is_real(DType dtype) { return dtype == DType::bf16 || dtype == DType::fp16 || dtype == DType::fp32; }

/// Each returns `piece` if it has that type, and refuses it otherwise.
Piece typed(Piece piece, DType dtype);
Piece real(Piece piece);

/// In row-major order.
std::vector<float> floats_of(const Tensor& tensor);
std::vector<std::int64_t> integers_of(const Piece& piece);

/// The elements of a row-major host buffer.
template <class T>
std::span<T> elements_of(const Buffer& buffer) {
  return {static_cast<T*>(buffer.data), buffer.bytes() / sizeof(T)};
}

enum class Rounding : std::uint8_t { refused, allowed };

/// A row-major host copy in another floating type.
Buffer converted(const Piece& piece, DType dtype, Rounding rounding);

}  // namespace moesaic::checkpoint
