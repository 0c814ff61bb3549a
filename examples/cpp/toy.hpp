#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstdio>
#include <vector>

/// A layer small enough to check by hand. Each expert e copies x, applies ReLU and multiplies by e + 1.
namespace toy {

inline constexpr int kExperts = 4;
inline constexpr int kWidth = 64;
inline constexpr int kTokens = 2;
inline constexpr int kTopK = 2;

/// Exact for the small numbers used here.
inline std::uint16_t bf16(float value) { return std::bit_cast<std::uint32_t>(value) >> 16; }

/// [kExperts, kWidth, kWidth]: expert e is the identity times 1 + e · step.
inline std::vector<std::uint16_t> diagonals(float step) {
  std::vector<std::uint16_t> weights(kExperts * kWidth * kWidth);
  for (int row = 0; row < kExperts * kWidth; ++row)
    weights[row * kWidth + row % kWidth] = bf16(1 + row / kWidth * step);
  return weights;
}

inline const std::vector<std::uint16_t> up = diagonals(0);
inline const std::vector<std::uint16_t> down = diagonals(1);
inline const std::vector<std::uint16_t> x(kTokens* kWidth, bf16(2));
inline const std::vector<std::int32_t> ids{0, 3, 1, 2};
inline const std::vector<float> gates{0.75F, 0.25F, 0.5F, 0.5F};

/// 2 · (0.75 · 1 + 0.25 · 4) for the first token, and 2 · (0.5 · 2 + 0.5 · 3) for the second.
inline int report(const std::vector<std::uint16_t>& y) {
  const bool right = std::count(y.begin(), y.begin() + kWidth, bf16(3.5F)) == kWidth &&
                     std::count(y.begin() + kWidth, y.end(), bf16(5)) == kWidth;
  std::puts(right ? "The output is right." : "The output is WRONG.");
  return right ? 0 : 1;
}

}  // namespace toy
