#pragma once

#include <cstdint>
#include <vector>

#include "core/layers.hpp"

/// The layer in double precision, written from its definition. It shares no arithmetic with either backend.
namespace moesaic::test {

/// Row-major.
using Matrix = std::vector<double>;

/// Any floating tensor. uint8 is read as E8M0.
Matrix values_of(const Tensor& tensor);
Matrix dequantize(const Weights& weights, int group, int expert);
Matrix dequantize(const Quantized& x);

struct ReferenceOptions {
  bool fp8_rounding = true;              ///< if not, FP8 modes leave x and h as they are
  const Quantized* quantized = nullptr;  ///< in place of the batch's x
};

Matrix reference(const Layer& layer, const Batch& batch, const ReferenceOptions& options = {});

/// Each row's relative L2 error. A row that should be zero must be exactly so.
std::vector<double> row_errors(const Matrix& actual, const Matrix& expected, std::int64_t width);

/// The worst and the median row are within what rounding explains.
::testing::AssertionResult matches(const Tensor& out, const Matrix& expected, const Config& config);

/// Packs the layer, runs the batch and compares.
::testing::AssertionResult computes(const Layer& layer, const Batch& batch, Device device, const Launch& launch = {});

}  // namespace moesaic::test
