#pragma once

#include "formats/codec/panel.hpp"
#ifdef __CUDACC__
#include "formats/codec/pairs.cuh"
#endif

namespace moesaic::codec {

/// After the data come four 16-bit scales for each [group][quad], then four zero-point nibbles for each.
MOESAIC_SHARED constexpr int wide_scale_offset(int quad, int group) { return (group * kQuads + quad) * 8; }
MOESAIC_SHARED constexpr int zero_points_offset(int quad, int group, int groups) {
  return groups * kQuads * 8 + (group * kQuads + quad) * 2;
}

/// INT4 as 16-bit floats: (nibble - zero point) × scale, rounded once. A nibble in the low bits of a float whose last
/// place is worth 1 is that float plus the nibble.
template <DType kType, DType kScaleType>
struct Int4 : Codec {
  static constexpr DType kOperand = kType;
  static constexpr int kDepth = 128;  // the largest group, so that no scale is stored twice
  static constexpr int kDataBytes = kPanelRows * kDepth / 2;
  static constexpr bool kWideScales = true;
  static constexpr bool kSaturates = kType == DType::bf16;

  static MOESAIC_SHARED Place place(int word, int unit) { return nibble_step_place(word, unit, 2); }

  /// Even inputs go to the low half of the word and odd ones to the high half.
  static MOESAIC_SHARED std::uint32_t arrange(std::uint32_t source) {
    std::uint32_t word = 0;
    for (int i = 0; i < 8; ++i) word |= (source >> (4 * i) & 15) << (i / 2 * 4 + i % 2 * 16);
    return word;
  }

  static MOESAIC_SHARED std::uint32_t restore(std::uint32_t word) {
    std::uint32_t source = 0;
    for (int i = 0; i < 8; ++i) source |= (word >> (i / 2 * 4 + i % 2 * 16) & 15) << (4 * i);
    return source;
  }

#ifdef __CUDACC__
  struct Decoder {
    Words words;
    std::uint32_t scales[2];
    std::uint32_t zero_points[2];

    __device__ Decoder(const std::byte* block, int atom, int cell, const Options& options, const uint2* /*table*/)
        : words(load_vector(block, 2 * cell + atom)) {
      const std::byte* tail = block + kDataBytes;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int group = (2 * atom + i) * options.groups / 4;
        scales[i] = *reinterpret_cast<const std::uint32_t*>(tail + wide_scale_offset(quad(), group) + 4 * cell);
        const std::uint32_t nibbles =
            options.zero_points
                ? *reinterpret_cast<const std::uint16_t*>(tail + zero_points_offset(quad(), group, options.groups))
                : 0x8888;
        zero_points[i] = __byte_perm(nibbles, 0, 0x4140) >> (4 * cell);
      }
    }

    static __device__ Pair<kType> offset_nibbles(std::uint32_t bits) {
      return as_pair<kType>(mask_and_merge(bits, 0x000F000F, kType == DType::bf16 ? 0x43004300 : 0x64006400));
    }

    __device__ void decode(int step, std::uint32_t (&registers)[4]) const {
      const Pair<kType> zeros = offset_nibbles(zero_points[step / 2]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Pair<kType> steps = __hsub2(offset_nibbles(words.at[step] >> (4 * i)), both(zeros, i % 2));
        registers[i] = as_bits(scaled(steps, as_pair<kScaleType>(scales[step / 2]), i % 2));
      }
    }

    static __device__ Pair<kType> scaled(Pair<kType> steps, Pair<kScaleType> scale, int half) {
      if constexpr (kType == kScaleType) {
        return __hmul2(steps, both(scale, half));
      } else {
        // An FP16 scale is the sum of two BF16, and the product with the smaller one is exact.
        const float2 exact = __half22float2(scale);
        const __nv_bfloat162 high = __float22bfloat162_rn(exact);
        const __nv_bfloat162 low = __floats2bfloat162_rn(exact.x - __low2float(high), exact.y - __high2float(high));
        return __hfma2(steps, both(high, half), __hmul2(steps, both(low, half)));
      }
    }
  };
#endif
};

using Int4Bf16 = Int4<DType::bf16, DType::bf16>;
using Int4Fp16 = Int4<DType::fp16, DType::fp16>;
using Int4Mixed = Int4<DType::bf16, DType::fp16>;

}  // namespace moesaic::codec
