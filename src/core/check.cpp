#include "core/check.hpp"

#include <algorithm>
#include <vector>

namespace moesaic {

std::string shape_text(std::span<const std::int64_t> shape) {
  std::vector<std::string> sizes;
  for (const std::int64_t size : shape) sizes.push_back(size == kAnySize ? "any" : std::to_string(size));
  return fmt::format("[{}]", fmt::join(sizes, ", "));
}

void expect_dtype(std::string_view name, const Tensor& tensor, std::span<const DType> allowed) {
  if (std::ranges::find(allowed, tensor.dtype) != allowed.end()) return;
  fail<TypeError>("{} has type {}, but must be {}", name, tensor.dtype, fmt::join(allowed, " or "));
}

void expect_shape(std::string_view name, const Tensor& tensor, std::span<const std::int64_t> shape) {
  require(tensor.rank >= 0 && tensor.rank <= Tensor::kMaxRank, "{} has rank {}, but the limit is {}", name, tensor.rank,
          Tensor::kMaxRank);
  const auto fits = [](std::int64_t size, std::int64_t wanted) {
    return size >= 0 && (wanted == kAnySize || size == wanted);
  };
  if (std::ranges::equal(tensor.sizes(), shape, fits)) return;
  fail("{} has shape [{}], but must be {}", name, fmt::join(tensor.sizes(), ", "), shape_text(shape));
}

void expect_device(std::string_view name, const Tensor& tensor, Device device) {
  require(tensor.device == device, "{} is on {}, but must be on {}", name, tensor.device, device);
  require(tensor.data != nullptr || tensor.count() == 0, "{} has a null address", name);
  const std::size_t element = size_of(tensor.dtype);
  require((reinterpret_cast<std::uintptr_t>(tensor.data) & (element - 1)) == 0,
          "{} is at address {}, but must be aligned to {} bytes", name, tensor.data, element);
}

void expect_contiguous(std::string_view name, const Tensor& tensor) {
  if (tensor.is_contiguous()) return;
  fail("{} has shape {} and strides [{}], but must be contiguous", name, shape_text(tensor.sizes()),
       fmt::join(tensor.strides.begin(), tensor.strides.begin() + tensor.rank, ", "));
}

void expect_dense_rows(std::string_view name, const Tensor& matrix) {
  if (matrix.count() == 0) return;
  require(matrix.strides[1] == 1, "{} has a stride of {} along its rows, but must have 1", name, matrix.strides[1]);
  require(reinterpret_cast<std::uintptr_t>(matrix.data) % kVectorBytes == 0,
          "{} is at address {}, but must be aligned to {} bytes", name, matrix.data, kVectorBytes);
  if (matrix.shape[0] == 1) return;
  const auto element = static_cast<std::int64_t>(size_of(matrix.dtype));
  const std::int64_t pitch = matrix.strides[0] * element;
  require(matrix.strides[0] >= matrix.shape[1] && pitch % kVectorBytes == 0,
          "{} has rows {} bytes apart, but that must be a multiple of {} and at least {}", name, pitch, kVectorBytes,
          matrix.shape[1] * element);
}

}  // namespace moesaic
