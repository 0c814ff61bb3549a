#include "hopper/layout.hpp"

#include "formats/codec/codecs.hpp"
#include "hopper/planning.hpp"

namespace moesaic::hopper {
namespace {

using codec::kCellRows;
using codec::kPanelRows;
using codec::RowScale;

int first_gemm_panels(const SlotLayout& layout, int intermediate) {
  if (layout.is_fp8()) {  // the kernel fills the rest of the last group of h with zeros
    return layout.gated ? ceil_div(intermediate, kCellRows) : 2 * ceil_div(intermediate, 2 * kPanelRows);
  }
  return ceil_div(round_up(intermediate, layout.depth), layout.gated ? kCellRows : kPanelRows);
}

template <class Codec>
SlotLayout layout_with(const ExpertsSpec& spec) {
  SlotLayout layout;
  layout.depth = Codec::kDepth;
  layout.operand = Codec::kOperand;
  layout.in_registers = Codec::kInRegisters;
  layout.lookup = Codec::kLookup;
  layout.gated = spec.gated;
  layout.options = {.groups = Codec::kInRegisters ? Codec::kDepth / spec.group : 0, .zero_points = spec.zero_points};
  if (spec.format == Format::mxfp4 || spec.format == Format::mxfp8) layout.row_scale = RowScale::largest_exponent;
  if (spec.format == Format::fp8_channel) layout.row_scale = RowScale::given;
  const int scale_bits = (Codec::kWideScales ? 16 : 8) + (spec.zero_points ? 4 : 0);
  layout.block_bytes = Codec::kDataBytes + layout.options.groups * kPanelRows * scale_bits / 8;

  layout.bytes = SlotHeader::kBytes;
  const auto reserve = [&](bool present, std::size_t bytes) -> std::size_t {
    if (!present) return 0;
    const std::size_t offset = layout.bytes;
    layout.bytes += round_up<std::size_t>(bytes, 128);
    return offset;
  };
  const auto matrix = [&](int panels, int inputs) {
    MatrixLayout result{.panels = panels, .blocks = ceil_div(inputs, Codec::kDepth)};
    const std::size_t blocks = static_cast<std::size_t>(panels) * result.blocks;
    const std::size_t row_floats = sizeof(float) * kPanelRows * panels;
    result.data = reserve(true, blocks * layout.block_bytes);
    result.block_scales = reserve(Codec::kBlockScales, blocks * kBlockScaleBytes);
    result.row_scales = reserve(layout.row_scale != RowScale::none, row_floats);
    result.biases = reserve(spec.biases, row_floats);
    return result;
  };
  layout.gemms[kFirstGemm] = matrix(first_gemm_panels(layout, spec.intermediate), spec.hidden);
  layout.gemms[kSecondGemm] = matrix(ceil_div(spec.hidden, kPanelRows), spec.intermediate);
  return layout;
}

}  // namespace

SlotLayout SlotLayout::of(const ExpertsSpec& spec) {
  return codec::with_codec(spec, [&]<class Codec>(Codec) { return layout_with<Codec>(spec); });
}

std::size_t slot_bytes(const ExpertsSpec& spec) { return SlotLayout::of(spec).bytes; }

}  // namespace moesaic::hopper
