#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "parallel/group.hpp"

namespace moesaic::parallel {

/// What travels for one token: x, its slots, their gates, and x's scales if it is quantised. Offsets count bytes.
struct Record {
  std::optional<QuantizeInputOptions> quantized;  ///< to fp8_block, where the experts would round x that way themselves
  int ids;
  int gates;
  int scales;
  int scale_count;
  int bytes;  ///< a multiple of 16

  Record(const ExpertsSpec& spec, int top_k);

  [[nodiscard]] DType scale_dtype() const {
    return quantized && quantized->power_of_two_scales ? DType::e8m0 : DType::fp32;
  }
};

/// Where one block's temporary tensors lie in the group's memory, in bytes.
struct BufferLayout {
  Record record;
  std::size_t routing;
  std::size_t shared_ids;
  std::size_t positions;
  std::size_t run_counts;
  std::size_t codes;  ///< with the next, this rank's x when quantised
  std::size_t scales;
  std::size_t sent;      ///< records
  std::size_t received;  ///< records
  std::size_t partial;   ///< this rank's sum for each token that it received
  std::size_t returned;  ///< the ranks' sums for this rank's tokens
  std::size_t shared_output;
  std::size_t scratch;  ///< for the experts; it reaches to the end
  std::size_t bytes;

  BufferLayout(const Group& group, const Block& block);
};

}  // namespace moesaic::parallel
