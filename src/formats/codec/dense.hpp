#pragma once

#include <type_traits>

#include "formats/codec/panel.hpp"

namespace moesaic::codec {

/// Weights that the tensor cores read from shared memory as they are: each cell of a block is one swizzled atom.
template <DType kType, bool kScaledBlocks = false>
struct Dense : Codec {
  using Unit = std::conditional_t<kType == DType::e4m3, std::uint8_t, std::uint16_t>;
  static constexpr DType kOperand = kType;
  static constexpr int kDepth = kAtomBytes / sizeof(Unit);
  static constexpr int kDataBytes = kPanelRows * kAtomBytes;
  static constexpr bool kInRegisters = false;
  static constexpr bool kBlockScales = kScaledBlocks;

  static MOESAIC_SHARED Place place(int word, int unit) {
    const int line = word / 32 % kCellRows;
    const int cell = word / 32 / kCellRows;
    const int byte = swizzled(line, word / 4 % 8) * 16 + word % 4 * 4;
    return {panel_row(line / 16 * 8 + line % 8, cell, line / 8 % 2), byte / static_cast<int>(sizeof(Unit)) + unit};
  }
};

using Bf16 = Dense<DType::bf16>;
using Fp16 = Dense<DType::fp16>;
using Fp8 = Dense<DType::e4m3>;
using Fp8Block = Dense<DType::e4m3, true>;

}  // namespace moesaic::codec
