#include "checkpoint/projection.hpp"

#include <algorithm>
#include <array>
#include <tuple>

#include "checkpoint/values.hpp"
#include "formats/format_table.hpp"

namespace moesaic::checkpoint {
namespace {

/// What a scale's type says of the format.
enum class ScaleType : std::uint8_t { any, real, e4m3, exponent };

ScaleType scale_type_of(DType dtype) {
  if (as_scale_dtype(dtype) == DType::e8m0) return ScaleType::exponent;
  return dtype == DType::e4m3 ? ScaleType::e4m3 : ScaleType::real;
}

/// A way to store quantised weights, known by the name and type of the weight and the type of its scale.
struct Encoding {
  std::string_view part;
  DType dtype;
  ScaleType scale;
  std::optional<Method> method;  ///< where the tensors alone cannot tell
  Format format;                 ///< the scale's shape tells the FP8 formats apart
  Packing packing = Packing::plain;
};

constexpr auto kEncodings = std::to_array<Encoding>({
    {"weight", DType::e4m3, ScaleType::any, {}, Format::fp8_block},
    {"weight", DType::u8, ScaleType::e4m3, {}, Format::nvfp4},
    {"weight", DType::u8, ScaleType::exponent, {}, Format::mxfp4},
    {"weight", DType::u8, ScaleType::real, Method::modelopt, Format::int4, Packing::signed_outputs},
    {"weight", DType::i8, ScaleType::any, Method::fp8, Format::mxfp4},
    {"weight", DType::i8, ScaleType::real, Method::w4afp8, Format::int4, Packing::signed_inputs},
    {"weight", DType::i8, ScaleType::real, Method::modelopt, Format::int4, Packing::signed_inputs},
    {"blocks", DType::u8, ScaleType::exponent, {}, Format::mxfp4},
    {"weight_packed", DType::u8, ScaleType::e4m3, {}, Format::nvfp4},
    {"weight_packed", DType::u8, ScaleType::exponent, {}, Format::mxfp4},
    {"weight_packed", DType::i32, ScaleType::real, Method::compressed_tensors, Format::int4},
    {"qweight", DType::i32, ScaleType::real, Method::gptq, Format::int4},
    {"qweight", DType::i32, ScaleType::real, Method::awq, Format::int4, Packing::awq},
});

/// What a quantiser calls the scale, for the error when no expert has one.
std::string_view usual_scale(const Quantizer& quantizer, std::string_view data) {
  if (data.ends_with("qweight") || data.ends_with("blocks")) return "scales";
  const bool deepseek = quantizer.method == Method::fp8 && quantizer.format != Format::fp8_tensor;
  return deepseek || quantizer.method == Method::w4afp8 ? "weight_scale_inv" : "weight_scale";
}

}  // namespace

Projection::Projection(Layout layout, const Quantizer& quantizer)
    : layout_(std::move(layout)),
      data_(claim_required({"weight", "weight_packed", "qweight", "blocks"}, "weight")),
      bias_(layout_.needs_bias ? claim_required({"bias"}, "bias") : layout_.claim({"bias"})),
      input_scale_(layout_.claim({"input_scale", "activation_scale"})),
      input_multiplier_(layout_.claim({"pre_quant_scale", "input_quantizer._pre_quant_scale"})) {
  has_input_scale_ = !input_scale_.empty();
  if (!has_input_scale_) input_scale_ = layout_.expected("input_scale");

  data_dtype_ = layout_.whole(data_, 0).dtype;
  if (is_real(data_dtype_)) {
    format_ = data_dtype_ == DType::fp16 ? Format::fp16 : Format::bf16;
    return;
  }
  find_encoding(quantizer);
  if (data_dtype_ == DType::e4m3) find_fp8_format(quantizer);
  find_group(quantizer);
  if (format_ == Format::fp8_block && layout_.is_fused()) refuse_mixed_blocks();

  if (format_ == Format::nvfp4) {
    const bool packed = data_.ends_with("weight_packed");
    global_scale_ =
        claim_required({"weight_scale_2", "weight_global_scale"}, packed ? "weight_global_scale" : "weight_scale_2");
  }
  if (format_ == Format::int4) {
    const bool required = quantizer.format == format_ && quantizer.zero_points;
    const std::string_view part = data_.ends_with("qweight") ? "qzeros" : "weight_zero_point";
    zero_point_ = required ? claim_required({part}, part) : layout_.claim({part});
    group_index_ = layout_.claim({"g_idx", "weight_g_idx"});
  }
  // These repeat what is known, or serve FP4 and INT4 kernels that rescale; none changes a weight's value.
  for (const std::string_view part : {"weight_shape", "input_global_scale"}) std::ignore = layout_.claim({part});
  if (packing_ == Packing::signed_outputs) std::ignore = layout_.claim({"weight_scale_2"});
}

std::string Projection::claim_required(std::initializer_list<std::string_view> parts, std::string_view usual) const {
  const std::string pattern = layout_.claim(parts);
  return pattern.empty() ? layout_.expected(usual) : pattern;
}

void Projection::find_encoding(const Quantizer& quantizer) {
  scale_ = claim_required({"weight_scale", "weight_scale_inv", "scale", "scale_inv", "scales"},
                          usual_scale(quantizer, data_));
  scale_dtype_ = layout_.whole(scale_, 0).dtype;
  const auto* encoding = std::ranges::find_if(kEncodings, [&](const Encoding& row) {
    return row.dtype == data_dtype_ && (row.scale == ScaleType::any || row.scale == scale_type_of(scale_dtype_)) &&
           row.method.value_or(quantizer.method) == quantizer.method && layout_.claim({row.part}) == data_;
  });
  if (encoding == kEncodings.end()) {
    layout_.whole(data_, 0).refuse<TypeError>("has type {} and {} scales, which {}", data_dtype_, scale_dtype_,
                                              quantizer.name.empty()
                                                  ? "config.json does not explain"
                                                  : "is no encoding of " + quantizer.name + " that we know");
  }
  format_ = encoding->format;
  packing_ = encoding->packing;
  if (scale_type_of(scale_dtype_) == ScaleType::real) real(layout_.whole(scale_, 0));
  const bool alternates = layout_.outputs == Outputs::even;
  if (format_ == Format::int4 && alternates)
    layout_.whole(data_, 0).refuse("is interleaved int4, which is not supported");
  // These two have one orientation, whatever the model's 16-bit weights have.
  if (encoding->part == "qweight" || encoding->part == "blocks") layout_.transposed = encoding->part == "qweight";
}

void Projection::find_fp8_format(const Quantizer& quantizer) {
  const bool declared = info_of(quantizer.format).data_dtype == DType::e4m3;
  const Format usual = declared ? quantizer.format : Format::fp8_block;
  const Extent found = layout_.extent_of(scale_);
  for (const Format candidate : {usual, Format::mxfp8, Format::fp8_channel, Format::fp8_block, Format::fp8_tensor}) {
    format_ = candidate;
    group_ = info_of(candidate).groups.front();
    const bool type_fits = candidate != Format::mxfp8 || scale_type_of(scale_dtype_) == ScaleType::exponent;
    if (type_fits && scale_extent() == found) return;
  }
  format_ = usual;  // of_expert will report the scale's shape against this
}

void Projection::find_group(const Quantizer& quantizer) {
  const std::span<const int> groups = info_of(format_).groups;
  group_ = groups.front();
  if (groups.size() == 1) return;

  // A last group may be partial, and then the shape alone is ambiguous: config.json comes first.
  if (quantizer.format == format_ && quantizer.group > 0) group_ = quantizer.group;
  const std::int64_t inputs = layout_.size.columns;
  const std::int64_t columns = std::max<std::int64_t>(layout_.extent_of(scale_).columns, 1);
  const int least = std::ranges::min(groups);
  if (columns != ceil_div<std::int64_t>(inputs, group_) && inputs % (columns * least) == 0) {
    group_ = static_cast<int>(inputs / columns);
  }
  // int4 scales can be repeated to make smaller groups.
  if (format_ == Format::int4 ? group_ % least == 0 : std::ranges::count(groups, group_) > 0) return;
  layout_.whole(scale_, 0).refuse("has a scale for every {} inputs, but {} needs groups of {}", group_, format_,
                                  fmt::to_string(fmt::join(groups, " or ")));
}

/// Blocks that were cut from a fused tensor as a whole serve gate and up alike, unless an edge falls between the two.
void Projection::refuse_mixed_blocks() const {
  const std::int64_t outputs = layout_.size.rows;
  const Piece scale = layout_.whole(scale_, 0);
  const bool cut_as_whole = scale.count() == ceil_div<std::int64_t>(2 * outputs, group_) * scale_extent().columns;
  if (layout_.outputs == Outputs::even || (cut_as_whole && outputs % group_ != 0)) {
    scale.refuse("has blocks of {} outputs that mix gate and up, which is not supported", group_);
  }
}

Extent Projection::data_extent() const {
  const auto [outputs, inputs] = layout_.size;
  if (info_of(format_).bits() != 4) return layout_.size;
  const auto nibbles = static_cast<std::int64_t>(2 * size_of(data_dtype_));
  const bool along_outputs = packing_ == Packing::signed_outputs || packing_ == Packing::awq;
  return along_outputs ? Extent{outputs / nibbles, inputs} : Extent{outputs, inputs / nibbles};
}

Extent Projection::scale_extent() const {
  const auto [outputs, inputs] = layout_.size;
  const Tensor plain = *plain_layout(format_, {1, outputs, inputs}, group_, scale_dtype_).scale;
  return {plain.rank > 1 ? plain.shape[1] : 1, plain.rank > 2 ? plain.shape[2] : 1};
}

StoredProjection Projection::of_expert(int expert) const {
  const auto [outputs, inputs] = layout_.size;
  const auto along_inputs = [&, size = inputs](const std::string& pattern) {
    Piece part = layout_.whole(pattern, expert);
    if (part.count() != size) part.refuse("has shape {}, but must be [{}]", shape_text(part.sizes()), size);
    return part;
  };
  StoredProjection stored{typed(layout_.matrix(data_, expert, data_extent()), data_dtype_)};
  if (!scale_.empty()) stored.scale = typed(layout_.matrix(scale_, expert, scale_extent()), scale_dtype_);
  if (!global_scale_.empty()) stored.global_scale = real(layout_.matrix(global_scale_, expert, {1, 1}));
  if (has_zero_points()) {
    stored.zero_point = typed(layout_.matrix(zero_point_, expert, {outputs / 8, scale_extent().columns}), DType::i32);
  }
  if (has_bias()) stored.bias = real(layout_.matrix(bias_, expert, {outputs, 1}));
  if (!group_index_.empty()) stored.group_index = along_inputs(group_index_);
  if (!input_multiplier_.empty()) {
    const Piece multiplier = real(along_inputs(input_multiplier_));
    if (!std::ranges::all_of(floats_of(multiplier), [](float value) { return value == 1.0F; })) {
      multiplier.refuse("scales each input before the expert (pre_quant_scale), which is not supported");
    }
  }
  return stored;
}

std::string Projection::encoding() const {
  std::string text(name_of(format_));
  if (!scale_.empty()) text += fmt::format(" with {} scales", scale_dtype_);
  if (group_ > 0) text += fmt::format(" for groups of {}", group_);
  return has_zero_points() ? text + " and zero points" : text;
}

Piece Projection::input_scale(int expert) const { return real(layout_.matrix(input_scale_, expert, {1, 1})); }

}  // namespace moesaic::checkpoint
