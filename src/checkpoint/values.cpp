#include "checkpoint/values.hpp"

#include <cmath>

#include "formats/elements.hpp"
#include "formats/format_table.hpp"

namespace moesaic::checkpoint {

Piece typed(Piece piece, DType dtype) {
  if (piece.dtype != dtype) piece.refuse<TypeError>("has type {}, but must be {}", piece.dtype, dtype);
  return piece;
}

Piece real(Piece piece) {
  if (!is_real(piece.dtype)) piece.refuse<TypeError>("has type {}, but must be a 16- or 32-bit float", piece.dtype);
  return piece;
}

std::vector<float> floats_of(const Tensor& tensor) {
  const Buffer dense = Buffer::copy_of(tensor, Device::cpu());
  std::vector<float> values(dense.count());
  for (std::int64_t i = 0; i < std::ssize(values); ++i) values[i] = load_float(dense.data, dense.dtype, i);
  return values;
}

std::vector<std::int64_t> integers_of(const Piece& piece) {
  if (piece.dtype != DType::i64) typed(piece, DType::i32);
  const Buffer dense = Buffer::copy_of(piece, Device::cpu());
  const auto widened = [](auto values) { return std::vector<std::int64_t>(values.begin(), values.end()); };
  return piece.dtype == DType::i64 ? widened(elements_of<std::int64_t>(dense))
                                   : widened(elements_of<std::int32_t>(dense));
}

Buffer converted(const Piece& piece, DType dtype, Rounding rounding) {
  if (as_scale_dtype(piece.dtype) == dtype) return Buffer::copy_of(piece, Device::cpu());
  const std::vector<float> values = floats_of(piece);
  Buffer result = Buffer::allocate(dtype, Device::cpu(), piece.sizes());
  for (std::int64_t i = 0; i < std::ssize(values); ++i) {
    store_float(result.data, dtype, i, values[i]);
    const float stored = load_float(result.data, dtype, i);
    if (stored == values[i] || (std::isnan(stored) && std::isnan(values[i]))) continue;
    if (!is_real(dtype) || !std::isfinite(stored)) piece.refuse("holds {}, which {} cannot", values[i], dtype);
    if (rounding == Rounding::refused) {
      piece.refuse("is {} and holds {}, which {} would round; name a math to accept that", piece.dtype, values[i],
                   dtype);
    }
  }
  return result;
}

}  // namespace moesaic::checkpoint
