#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "formats/codec/panel.hpp"

/// Arithmetic on two 16-bit floats in one register, and the loads that decoders share.
namespace moesaic::codec {

template <DType kType>
using Pair = std::conditional_t<kType == DType::bf16, __nv_bfloat162, __half2>;

template <DType kType = DType::bf16>
__device__ __forceinline__ Pair<kType> as_pair(std::uint32_t bits) {
  Pair<kType> pair;
  memcpy(static_cast<void*>(&pair), &bits, sizeof(bits));
  return pair;
}

template <class P>
__device__ __forceinline__ std::uint32_t as_bits(P pair) {
  std::uint32_t bits;
  memcpy(&bits, &pair, sizeof(bits));
  return bits;
}

/// One half in both. The multiplier reads either half of an operand for free.
template <class P>
__device__ __forceinline__ P both(P pair, int half) {
  return half == 0 ? P{pair.x, pair.x} : P{pair.y, pair.y};
}

/// (bits & mask) | others in one instruction; the compiler makes two of it when both are constants.
__device__ __forceinline__ std::uint32_t mask_and_merge(std::uint32_t bits, std::uint32_t mask, std::uint32_t others) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(bits) : "r"(mask), "r"(others));
  return bits;
}

/// Unlike __byte_perm, keeps each selector's top bit, which asks for the byte's sign in all eight bits.
__device__ __forceinline__ std::uint32_t permute(std::uint32_t low, std::uint32_t high, std::uint32_t selectors) {
  std::uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
  return bytes;
}

struct Words {
  std::uint32_t at[4];
};

__device__ __forceinline__ Words load_words(const std::byte* source) {
  const uint4 vector = *reinterpret_cast<const uint4*>(source);
  return {vector.x, vector.y, vector.z, vector.w};
}

__device__ __forceinline__ Words load_vector(const std::byte* block, int vector) {
  return load_words(block + (vector * kWarpgroup + threadIdx.x % kWarpgroup) * 16);
}

__device__ __forceinline__ int quad() { return static_cast<int>(threadIdx.x % kWarpgroup / 4); }

/// The scale word of each of an atom's four steps, with the bytes of `cell` first in both its halves.
__device__ __forceinline__ Words load_step_scales(const std::byte* scales, int groups, int cell) {
  Words words;
  if (groups == 4) {
    words = load_words(scales + quad() * 16);
  } else {
    const uint2 two = *reinterpret_cast<const uint2*>(scales + quad() * 8);
    words = {two.x, two.x, two.y, two.y};
  }
#pragma unroll
  for (std::uint32_t& word : words.at) word >>= 8 * cell;
  return words;
}

/// A scale word's two first bytes as BF16 powers of two.
__device__ __forceinline__ __nv_bfloat162 powers_of_two(std::uint32_t scale_word) {
  return as_pair((scale_word << 7) & 0x7F807F80);
}

}  // namespace moesaic::codec
