#include "bench/matrices.hpp"

#include <cmath>

#include "bench/machine.hpp"
#include "bench/models.hpp"
#include "formats/format_table.hpp"

namespace moesaic::bench {
namespace {

using Element = Encoding::Element;

constexpr float kE4m3Deviation = 100;
constexpr float kE2m1Deviation = 3;
constexpr float kInt4Deviation = 4.6F;
/// Puts scales that are themselves E4M3 high in that type's range, as quantisers do.
constexpr float kE4m3ScaleGain = 256;

Buffer upload(std::span<const std::int32_t> values, Device device) {
  return Buffer::copy_of(Tensor::of(values.data(), DType::i32, Device::cpu(), {std::ssize(values)}), device);
}

Element element_of(DType dtype) { return dtype == DType::u8 ? Element::e2m1 : Element::plain; }

}  // namespace

Encoding encoding_of(const Model& model, int outputs, int inputs) {
  const FormatInfo& info = info_of(model.format);
  Encoding encoding{.element = model.format == Format::int4 ? Element::int4 : element_of(info.data_dtype),
                    .dtype = info.data_dtype,
                    .global_scale = info.global_scale};
  if (info.scale_kind == ScaleKind::none) return encoding;
  const int group = scale_group(model);
  encoding.scale_dtype = model.power_of_two_scales ? DType::e8m0 : info.scale_dtypes[0];
  if (model.format == Format::int4) encoding.scale_dtype = activation_dtype(model);
  encoding.block_rows = info.scale_kind == ScaleKind::block ? group : 1;
  if (info.scale_kind == ScaleKind::tensor) encoding.block_rows = outputs;
  encoding.block_columns = group == 0 ? inputs : group;
  return encoding;
}

Encoding encoding_of(InputFormat format, int tokens, int hidden) {
  const InputFormatInfo& info = info_of(format);
  return {.element = element_of(info.data_dtype),
          .dtype = info.data_dtype,
          .scale_dtype = info.scale_dtypes[0],
          .block_rows = format == InputFormat::fp8_tensor ? tokens : 1,
          .block_columns = info.group == 0 ? hidden : info.group,
          .global_scale = format == InputFormat::nvfp4};
}

void fill(const Tensor& contiguous, Distribution distribution, float gain, std::uint64_t seed) {
  run(contiguous.device, Fill{contiguous.count(), contiguous.data, contiguous.dtype, distribution, gain, seed});
}

Matrices::Matrices(const Encoding& encoding, Shape shape, Device device)
    : encoding_(encoding),
      shape_(shape),
      data_(Buffer::allocate(encoding.dtype, device,
                             {shape.count, shape.rows, shape.columns / (encoding.element == Element::plain ? 1 : 2)})) {
  if (encoding.block_rows != 0) {
    scale_ = Buffer::allocate(
        encoding.scale_dtype, device,
        {shape.count, ceil_div(shape.rows, encoding.block_rows), ceil_div(shape.columns, encoding.block_columns)});
  }
  if (encoding.global_scale) global_scale_ = Buffer::allocate(DType::fp32, device, {shape.count});
}

void Matrices::draw(std::uint64_t seed, float deviation) const {
  if (!scale_) {
    fill(data_, Distribution::normal, deviation, random_bits(seed, 0));
    return;
  }
  const bool nibbles = encoding_.element != Element::plain;
  fill(data_, nibbles ? Distribution::bytes : Distribution::normal, kE4m3Deviation, random_bits(seed, 0));
  const float nibble_deviation = encoding_.element == Element::e2m1 ? kE2m1Deviation : kInt4Deviation;
  const float gain = deviation / (nibbles ? nibble_deviation : kE4m3Deviation);
  if (global_scale_) {
    fill(*scale_, Distribution::spread, kE4m3ScaleGain, random_bits(seed, 1));
    fill(*global_scale_, Distribution::spread, gain / kE4m3ScaleGain, random_bits(seed, 2));
  } else if (size_of(scale_->dtype) == 1) {
    fill(*scale_, Distribution::octaves, std::exp2(std::round(std::log2(gain))), random_bits(seed, 1));
  } else {
    fill(*scale_, Distribution::spread, gain, random_bits(seed, 1));
  }
}

Weights Matrices::as_weights(Format format) const {
  Weights weights{.data = data_, .format = format, .scale = scale_, .global_scale = global_scale_};
  if (format == Format::fp8_channel) weights.scale = scale_->select(2, 0);
  if (format == Format::fp8_tensor) weights.scale = scale_->select(2, 0).select(1, 0);
  return weights;
}

Input Matrices::as_input(int matrix, std::optional<InputFormat> format) const {
  if (!format) return data_.select(0, matrix);
  Quantized input{data_.select(0, matrix), scale_->select(0, matrix), *format};
  if (format == InputFormat::fp8_tensor || format == InputFormat::fp8_token) input.scale = input.scale.select(1, 0);
  if (global_scale_) input.global_scale = global_scale_->slice(0, matrix, 1);
  return input;
}

Buffer Matrices::gather(int matrix, std::span<const std::int32_t> rows) const {
  const Buffer indices = upload(rows, data_.device);
  Buffer out = Buffer::allocate(DType::fp32, data_.device, {std::ssize(rows), shape_.columns});
  run(data_.device, Gather{out.count(), view(), matrix, static_cast<const std::int32_t*>(indices.data),
                           static_cast<float*>(out.data)});
  return out;
}

Buffer Matrices::multiply(std::span<const std::int32_t> matrices, const Tensor& vectors) const {
  const Buffer indices = upload(matrices, data_.device);
  Buffer out = Buffer::allocate(DType::fp32, data_.device, {std::ssize(matrices), shape_.rows});
  run(data_.device, Multiply{out.count(), view(), static_cast<const std::int32_t*>(indices.data),
                             static_cast<const float*>(vectors.data),
                             static_cast<int>(std::ssize(matrices) / vectors.shape[0]), static_cast<float*>(out.data)});
  return out;
}

double Matrices::bytes_per_matrix() const {
  return static_cast<double>(data_.bytes() + (scale_ ? scale_->bytes() : 0)) / shape_.count;
}

MatrixView Matrices::view() const {
  return {encoding_,
          shape_.rows,
          shape_.columns,
          data_.data,
          scale_ ? scale_->data : nullptr,
          global_scale_ ? static_cast<const float*>(global_scale_->data) : nullptr};
}

}  // namespace moesaic::bench
