#include "checkpoint/stored_experts.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>

#include "checkpoint/decode.hpp"
#include "files/files.hpp"
#include "formats/format_table.hpp"

namespace moesaic::checkpoint {
namespace {

/// Fills in what follows from the format: `group` and `scale_dtype` are the stored ones.
void set_format(ExpertsSpec& spec, Format format, int group, DType scale_dtype) {
  const FormatInfo& info = info_of(format);
  const auto stored_or_default = [](auto choices, auto stored) {
    return choices.empty() || std::ranges::count(choices, stored) > 0 ? stored : choices.front();
  };
  spec.format = format;
  spec.math = info.maths.front();
  spec.group =
      format == Format::int4 ? std::gcd(group, std::ranges::max(info.groups)) : stored_or_default(info.groups, group);
  spec.scale_dtype = info.scale_kind == ScaleKind::none
                         ? DType::fp32
                         : stored_or_default(info.scale_dtypes, as_scale_dtype(scale_dtype));
}

/// 4-bit weights meet FP8 activations only in a checkpoint that was made for that. NVFP4 in blocks of 16 never does.
bool declares_w4a8(const Quantizer& quantizer, const ExpertsSpec& spec) {
  return info_of(spec.format).bits() == 4 && quantizer.format == spec.format && quantizer.fp8_activations &&
         spec.group >= 32;
}

/// The `input_scale` of other modes, such as NVFP4's W4A4, is not an FP8 scale, and block formats scale dynamically.
bool takes_static_scales(const Quantizer& quantizer, const ExpertsSpec& spec) {
  return spec.math == Math::fp8 &&
         (spec.format == Format::fp8_tensor || spec.format == Format::fp8_channel || declares_w4a8(quantizer, spec));
}

}  // namespace

ExpertsSpec declared_spec(const Architecture& model, const Quantizer& quantizer, Role role) {
  const Family& family = *model.family;
  const bool routed = role == Role::routed;
  ExpertsSpec spec{.experts = routed ? model.experts : 1,
                   .hidden = model.hidden,
                   .intermediate = routed ? model.intermediate : model.shared_width,
                   .biases = routed && family.tensors.fused.biases,
                   .gated = family.activation.gated,
                   .activation = model.activation.kind,
                   .gates_on_input = routed && family.routing.gates_on_input};
  set_format(spec, routed ? quantizer.format : quantizer.shared_format.value_or(quantizer.format), quantizer.group,
             quantizer.scale_dtype);
  spec.zero_points = spec.format == Format::int4 && quantizer.zero_points;
  if (declares_w4a8(quantizer, spec)) spec.math = Math::fp8;
  spec.static_scales = quantizer.static_scales && takes_static_scales(quantizer, spec);
  return spec;
}

StoredExperts::StoredExperts(const Architecture& model, const Quantizer& quantizer, BlockTensors& tensors, Role role)
    : quantizer_(quantizer), spec_(declared_spec(model, quantizer, role)) {
  for (Layout& layout : role == Role::routed ? routed_layouts(model, tensors) : shared_layouts(model, tensors)) {
    projections_.emplace_back(std::move(layout), quantizer);
  }
  for (int expert = 0; expert < spec_.experts; ++expert) {
    for (const Projection& projection : projections_) std::ignore = projection.of_expert(expert);
  }
  adopt_encoding();
}

void StoredExperts::adopt_encoding() {
  const Projection& first = projections_.front();
  int group = 0;
  for (const Projection& other : projections_) {
    const bool same = other.format() == first.format() && other.has_zero_points() == first.has_zero_points() &&
                      other.scale_dtype() == first.scale_dtype() &&
                      (other.group() == first.group() || first.format() == Format::int4);
    if (!same) {
      other.of_expert(0).data.refuse("is {}, but {} is {}; an expert's projections must share one encoding",
                                     other.encoding(), first.of_expert(0).data.label(), first.encoding());
    }
    // One scale for a whole row goes with any group.
    if (other.format() != Format::int4 || other.group() < other.size().columns) group = std::gcd(group, other.group());
  }
  set_format(spec_, first.format(), group, first.scale_dtype());
  spec_.biases = std::ranges::any_of(projections_, &Projection::has_bias);
  // GPTQ stores zero points even where all are 8.
  spec_.zero_points = first.has_zero_points() && (quantizer_.method != Method::gptq || quantizer_.zero_points);
}

void StoredExperts::choose_math(std::optional<Math> requested) {
  if (projections_.front().data_dtype() == DType::fp32 && requested == Math::fp16) spec_.format = Format::fp16;
  const bool w4a8 = declares_w4a8(quantizer_, spec_);
  spec_.math = requested.value_or(w4a8 ? Math::fp8 : info_of(spec_.format).maths.front());
  spec_.static_scales =
      takes_static_scales(quantizer_, spec_) && std::ranges::any_of(projections_, &Projection::has_input_scale);
  spec_.check();
  for (int expert = 0; spec_.static_scales && expert < spec_.experts; ++expert) {
    for (const Projection& projection : projections_) std::ignore = projection.input_scale(expert);
  }
}

/// x is quantised once for all experts, so each projection takes the largest of their scales.
std::vector<float> StoredExperts::largest_input_scales() const {
  std::vector<float> scales;
  for (const Projection& projection : projections_) {
    float& largest = scales.emplace_back(0.0F);
    for (int expert = 0; expert < spec_.experts; ++expert) {
      const Piece stored = projection.input_scale(expert);
      const float scale = floats_of(stored).front();
      if (!std::isnormal(scale) || scale < 0) stored.refuse("holds the unusable scale {}", scale);
      largest = std::max(largest, scale);
    }
  }
  return scales;
}

Experts StoredExperts::load(const Activation& activation, const LoadOptions& options,
                            const std::optional<Share>& share) const {
  const std::vector<float> input_scales = spec_.static_scales ? largest_input_scales() : std::vector<float>{};
  // FP8 math rounds 4-bit weights by more than 16-bit scales do.
  const Rounding rounding = options.math || spec_.math == Math::fp8 ? Rounding::allowed : Rounding::refused;
  ExpertsSpec spec = spec_;
  std::vector<int> held(spec_.experts);
  std::iota(held.begin(), held.end(), 0);
  if (share) {
    held = share->experts;
    spec.experts = static_cast<int>(held.size());
    spec.intermediate = sharded_width(spec_, share->part.ranks);
    spec.first_expert = share->first_slot;
    spec.total_experts = share->slots;
  }
  Experts experts(spec, activation, options.device, options.stream);

  // One expert at a time, so that no copy of the layer exists beside the packed one.
  const bool whole = !share || share->part.ranks == 1;
  for (int slot = 0; slot < spec.experts; ++slot) {
    Decoder decoder(spec_, quantizer_.zero_offset, rounding);
    std::vector<Weights> parts;
    for (const Projection& projection : projections_) {
      if (whole && slot + 1 < spec.experts) read_ahead(projection.of_expert(held[slot + 1]).data);
      Weights weights = decoder.decode(projection, projection.of_expert(held[slot]));
      if (spec_.static_scales) {
        weights.input_scale = Tensor::of(&input_scales[parts.size()], DType::fp32, Device::cpu(), {1});
      }
      parts.push_back(weights);
    }
    const ExpertWeights weights{.gate = spec_.gated ? std::optional(parts.front()) : std::nullopt,
                                .up = parts[parts.size() - 2],
                                .down = parts.back()};
    experts.reload(whole ? OwnedWeights{weights} : shard(weights, share->part), {&slot, 1}, options.stream);
  }
  return experts;
}

}  // namespace moesaic::checkpoint
