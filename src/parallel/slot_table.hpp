#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "moesaic/placement.hpp"
#include "moesaic/tensor.hpp"

/// Between a placement and ParallelBlock::slots, its inverse on the device.
namespace moesaic::parallel {

inline void write_slot_table(std::span<const int> placement, const Tensor& table, Stream stream) {
  std::vector<std::int32_t> values(table.count());
  for (int slot = 0; slot < std::ssize(placement); ++slot) {
    if (placement[slot] == kEmptySlot) continue;
    std::int32_t* const row = &values[placement[slot] * table.shape[1]];
    const int copies = ++row[0];
    row[copies] = slot;
  }
  copy(Tensor::of(values.data(), DType::i32, Device::cpu(), table.sizes()), table, stream);
}

inline std::vector<int> read_slot_table(const Tensor& table, int slots, Stream stream) {
  std::vector<std::int32_t> values(table.count());
  copy(table, Tensor::of(values.data(), DType::i32, Device::cpu(), table.sizes()), stream);
  std::vector<int> placement(slots, kEmptySlot);
  for (int expert = 0; expert < table.shape[0]; ++expert) {
    const std::int32_t* const row = &values[expert * table.shape[1]];
    for (const std::int32_t slot : std::span(row + 1, row[0])) placement.at(slot) = expert;
  }
  return placement;
}

}  // namespace moesaic::parallel
