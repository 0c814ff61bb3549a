#pragma once

#include "formats/codec/panel.hpp"
#ifdef __CUDACC__
#include "formats/codec/pairs.cuh"
#endif

namespace moesaic::codec {

/// MXFP4 and NVFP4 as BF16, exactly. An E2M1 code whose sign, exponent and mantissa sit at bits 15, 8-7 and 6 is a
/// BF16 of 2^-126 times its value, so a shift, a mask and one multiply by the scale decode two weights.
template <bool kExponentScales, int kGroup>
struct Fp4AsBf16 : Codec {
  static constexpr DType kOperand = DType::bf16;
  static constexpr int kDepth = 64;
  static constexpr int kDataBytes = kPanelRows * kDepth / 2;
  static constexpr float kOutputScale = kExponentScales ? 0.5F : 256.0F;
  static constexpr bool kSaturates = !kExponentScales && kGroup == 32;

  static MOESAIC_SHARED Place place(int word, int unit) { return nibble_step_place(word, unit, 1); }

  /// Register `index` of the four that a word holds. Three tile the word by rotation; the last takes the gaps.
  static MOESAIC_SHARED std::uint32_t spread(std::uint32_t word, int index) {
    if (index == 0) return word & kFields;
    if (index == 1) return rotate_right(word, 4) & kFields;
    if (index == 2) return (word << 6) & kFields;
    return (rotate_right(word, 6) & kFields & ~kMantissas) | ((word << 2) & kMantissas);
  }

  static MOESAIC_SHARED std::uint32_t arrange(std::uint32_t source) {
    const std::uint32_t last = fields_of(source >> 24);
    return fields_of(source) | rotate_right(fields_of(source >> 8), 28) | fields_of(source >> 16) >> 6 |
           rotate_right(last & ~kMantissas, 26) | (last & kMantissas) >> 2;
  }

  static MOESAIC_SHARED std::uint32_t restore(std::uint32_t word) {
    std::uint32_t source = 0;
    for (int index = 0; index < 4; ++index) {
      const std::uint32_t fields = spread(word, index);
      const std::uint32_t nibbles = (fields >> 6 & 0x00070007) | (fields >> 12 & 0x00080008);
      source |= ((nibbles | nibbles >> 12) & 0xFF) << (8 * index);
    }
    return source;
  }

#ifdef __CUDACC__
  struct Decoder {
    Words words;
    Words scales;

    __device__ Decoder(const std::byte* block, int /*atom*/, int cell, const Options& /*options*/,
                       const uint2* /*table*/)
        : words(load_vector(block, cell)), scales(load_step_scales(block + kDataBytes, kDepth / kGroup, cell)) {}

    __device__ void decode(int step, std::uint32_t (&registers)[4]) const {
      const __nv_bfloat162 factors = kExponentScales ? powers_of_two(scales.at[step]) : e4m3_factors(step);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        registers[i] = as_bits(__hmul2(as_pair(spread(words.at[step], i)), both(factors, i % 2)));
      }
    }

    /// The scales times 2^118. Their bits alone read as 2^-120 times the value, which keeps subnormals and zero right.
    __device__ __nv_bfloat162 e4m3_factors(int step) const {
      const __nv_bfloat162 two_to_119 = as_pair(0x7B007B00);
      const std::uint32_t fields = (scales.at[step] << 4) & 0x07F007F0;
      return __hmul2(__hmul2(as_pair(fields), two_to_119), two_to_119);
    }
  };
#endif

 private:
  static constexpr std::uint32_t kFields = 0x81C081C0;
  static constexpr std::uint32_t kMantissas = 0x00400040;

  static MOESAIC_SHARED std::uint32_t rotate_right(std::uint32_t word, int bits) {
    return word >> bits | word << (32 - bits);
  }

  /// The two codes in the low byte, at their places in a pair of BF16.
  static MOESAIC_SHARED std::uint32_t fields_of(std::uint32_t byte) {
    const std::uint32_t nibbles = (byte & 0x0F) | (byte & 0xF0) << 12;
    return (nibbles & 0x00070007) << 6 | (nibbles & 0x00080008) << 12;
  }
};

using Mxfp4 = Fp4AsBf16<true, 32>;
using Nvfp4 = Fp4AsBf16<false, 16>;
using Nvfp4By32 = Fp4AsBf16<false, 32>;

}  // namespace moesaic::codec
