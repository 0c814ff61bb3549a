#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <random>
#include <vector>

#include "moesaic/tensor.hpp"

/// Tensors for tests. They are made on the host, and read from any device with any strides.
namespace moesaic::test {

using Shape = std::vector<std::int64_t>;

/// Rounds row-major `values` to any type, integers included.
Buffer from_floats(const std::vector<float>& values, DType dtype, const Shape& shape);
Buffer filled(float value, DType dtype, const Shape& shape);
/// Row-major values of any type. uint8 is read as a number.
std::vector<float> to_floats(const Tensor& tensor);
std::vector<std::int64_t> to_integers(const Tensor& tensor);
std::vector<std::uint8_t> to_bytes(const Tensor& tensor);
Buffer to_host(const Tensor& tensor);

/// Says where the first difference is, and how many there are.
::testing::AssertionResult same_bits(const Tensor& actual, const Tensor& expected);

class Random {
 public:
  explicit Random(std::uint64_t seed) : engine_(seed) {}

  /// Bell-shaped, with mean 0.
  Buffer normal(DType dtype, const Shape& shape, float deviation = 1.0F);
  Buffer uniform(DType dtype, const Shape& shape, float low, float high);
  /// From `low` to `high`, both included.
  Buffer integers(DType dtype, const Shape& shape, int low, int high);
  int integer(int low, int high);

 private:
  std::mt19937_64 engine_;
};

/// A row-major tensor between guard bytes. Every byte starts as 0xFF: NaN in each floating type, -1 in integers.
class Guarded : public Buffer {
 public:
  Guarded(DType element, Device where, const Shape& sizes);

  [[nodiscard]] ::testing::AssertionResult guards_intact() const;

 private:
  Tensor whole_;
};

}  // namespace moesaic::test
