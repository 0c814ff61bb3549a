#pragma once

#include "formats/codec/panel.hpp"
#ifdef __CUDACC__
#include "formats/codec/pairs.cuh"
#endif

namespace moesaic::codec {

/// MXFP8 as BF16, exactly. An E4M3 code with its sign at bit 15 and the rest at bits 10-4 is a BF16 of 2^-120 times its
/// value.
struct Mxfp8 : Codec {
  static constexpr DType kOperand = DType::bf16;
  static constexpr int kDepth = 64;
  static constexpr int kDataBytes = kPanelRows * kDepth;
  static constexpr float kOutputScale = 0x1p-7F;

  static MOESAIC_SHARED Place place(int word, int unit) { return row_step_place(word, unit); }

#ifdef __CUDACC__
  struct Decoder {
    Words halves[2];
    Words scales;

    __device__ Decoder(const std::byte* block, int /*atom*/, int cell, const Options& /*options*/,
                       const uint2* /*table*/)
        : halves{load_vector(block, 2 * cell), load_vector(block, 2 * cell + 1)},
          scales(load_step_scales(block + kDataBytes, 2, cell)) {}

    __device__ void decode(int step, std::uint32_t (&registers)[4]) const {
      const __nv_bfloat162 factors = powers_of_two(scales.at[step]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const std::uint32_t sign_extended = permute(halves[i % 2].at[step], 0, i < 2 ? 0x9180 : 0xB3A2);
        registers[i] = as_bits(__hmul2(as_pair((sign_extended << 4) & 0x87F087F0), both(factors, i % 2)));
      }
    }
  };
#endif
};

}  // namespace moesaic::codec
