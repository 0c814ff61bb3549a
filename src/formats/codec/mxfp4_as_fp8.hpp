#pragma once

#include "formats/codec/panel.hpp"
#ifdef __CUDACC__
#include "formats/codec/pairs.cuh"
#endif

namespace moesaic::codec {

/// MXFP4 as E4M3. A group's scale picks a table of the eight magnitudes times that scale, and a byte permute looks four
/// weights up in it. That is exact for scales down to 2^-14 of the row's largest.
struct Mxfp4AsFp8 : Codec {
  static constexpr DType kOperand = DType::e4m3;
  static constexpr int kDepth = 128;
  static constexpr int kDataBytes = kPanelRows * kDepth / 2;
  static constexpr bool kLookup = true;
  static constexpr int kTableEntries = 256;
  static constexpr float kOutputScale = 0x1p-6F;

  static MOESAIC_SHARED Place place(int word, int unit) { return row_step_place(word, unit); }

  /// Magnitudes stay in their nibbles. Signs move to where a mask, or a shift and a mask, makes them E4M3 signs.
  static MOESAIC_SHARED std::uint32_t arrange(std::uint32_t source) {
    std::uint32_t word = source & kMagnitudes;
    for (int i = 0; i < 8; ++i) word |= (source >> (4 * i + 3) & 1) << sign_bit(i);
    return word;
  }

  static MOESAIC_SHARED std::uint32_t restore(std::uint32_t word) {
    std::uint32_t source = word & kMagnitudes;
    for (int i = 0; i < 8; ++i) source |= (word >> sign_bit(i) & 1) << (4 * i + 3);
    return source;
  }

#ifdef __CUDACC__
  /// A row's largest scale is stored as 254 and becomes 64. Only groups of zeros can lie above it.
  static __device__ uint2 table_entry(int stored) {
    const float factor = stored == 255 ? 0.0F : from_e8m0(stored) * 0x1p-121F;
    std::uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 values{from_e2m1(2 * i) * factor, from_e2m1(2 * i + 1) * factor};
      pairs[i] = __nv_cvt_float2_to_fp8x2(values, __NV_SATFINITE, __NV_E4M3);
    }
    return {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16};
  }

  struct Decoder {
    Words halves[2];
    Words scales;
    const uint2* table;
    int first_selector;  ///< picks the first half's scale byte

    __device__ Decoder(const std::byte* block, int /*atom*/, int cell, const Options& /*options*/, const uint2* lookup)
        : halves{load_vector(block, 2 * cell), load_vector(block, 2 * cell + 1)},
          scales(load_step_scales(block + kDataBytes, 4, 0)),
          table(lookup),
          first_selector(0x4440 + cell) {}

    __device__ void decode(int step, std::uint32_t (&registers)[4]) const {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint2 entry = table[permute(scales.at[step], 0, first_selector + 2 * half)];
        const std::uint32_t word = halves[half].at[step];
        const std::uint32_t magnitudes = word & kMagnitudes;
        registers[half] = mask_and_merge(word, 0x80808080, permute(entry.x, entry.y, magnitudes));
        registers[half + 2] = mask_and_merge(word << 4, 0x80808080, permute(entry.x, entry.y, magnitudes >> 16));
      }
    }
  };
#endif

 private:
  static constexpr std::uint32_t kMagnitudes = 0x77777777;

  static MOESAIC_SHARED int sign_bit(int value) { return value < 4 ? 8 * value + 7 : 8 * (value - 4) + 3; }
};

}  // namespace moesaic::codec
