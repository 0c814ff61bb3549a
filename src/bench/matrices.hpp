#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "bench/jobs.hpp"

namespace moesaic::bench {

/// A stack of matrices in some encoding, holding random values and random scales.
class Matrices {
 public:
  struct Shape {
    int count;
    int rows;
    int columns;
  };

  /// Uninitialised until `draw`.
  Matrices(const Encoding& encoding, Shape shape, Device device);

  /// New contents in the same memory, whose values have about this standard deviation.
  void draw(std::uint64_t seed, float deviation) const;

  /// All of them, as one projection of a layer.
  [[nodiscard]] Weights as_weights(Format format) const;
  /// One of them, as a layer's input.
  [[nodiscard]] Input as_input(int matrix, std::optional<InputFormat> format) const;

  /// Float32 [rows, columns] on the device: some rows of one matrix.
  [[nodiscard]] Buffer gather(int matrix, std::span<const std::int32_t> rows) const;
  /// Float32 [matrices, rows] on the device: each named matrix times a vector, and zeros for -1. The float32
  /// `vectors` serve equal runs of the matrices.
  [[nodiscard]] Buffer multiply(std::span<const std::int32_t> matrices, const Tensor& vectors) const;

  [[nodiscard]] const Buffer& data() const { return data_; }
  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] double bytes_per_matrix() const;

 private:
  [[nodiscard]] MatrixView view() const;

  Encoding encoding_;
  Shape shape_;
  Buffer data_;
  std::optional<Buffer> scale_;
  std::optional<Buffer> global_scale_;
};

/// Of a projection of this model with so many outputs and inputs.
Encoding encoding_of(const Model& model, int outputs, int inputs);
/// Of an input of this size.
Encoding encoding_of(InputFormat format, int tokens, int hidden);

void fill(const Tensor& contiguous, Distribution distribution, float gain, std::uint64_t seed = 0);

template <class T>
std::vector<T> download(const Tensor& source) {
  const Buffer copy = Buffer::copy_of(source, Device::cpu());
  const T* values = static_cast<const T*>(copy.data);
  return {values, values + copy.count()};
}

}  // namespace moesaic::bench
