#pragma once

#include <functional>

#include "moesaic/tensor.hpp"

namespace moesaic::bench {

/// A function that queues out = a × bᵀ by cuBLASLt on `stream`, for square matrices on the current GPU: bf16 or E4M3,
/// and bf16 `out`. The library is loaded here and nowhere else; if it is absent, an Error says so.
std::function<void()> cublas_gemm(const Tensor& a, const Tensor& b, const Tensor& out, Stream stream);

}  // namespace moesaic::bench
