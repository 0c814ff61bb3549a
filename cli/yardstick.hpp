#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "moesaic/weights.hpp"

/// A fixed grid of cells on which other libraries were timed: bench/peers.csv.
namespace moesaic::cli {

inline constexpr std::string_view kPeersGpu = "NVIDIA H100 80GB HBM3";

struct Peer {
  std::string model;
  Format format = Format::bf16;
  Math math = Math::bf16;
  int tokens = 0;
  double floor_us = 0;
  std::string name;  ///< of the fastest library
  double us = 0;
  double target_us = 0;
};

std::span<const Peer> yardstick();

/// A word is a model, a format or a token count, and narrows its own column: "qwen3-30b bf16 nvfp4 1" gives two cells.
std::vector<Peer> choose_cells(const std::vector<std::string>& words);

}  // namespace moesaic::cli
