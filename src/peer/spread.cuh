#pragma once

#include <algorithm>
#include <cstdint>

#include "base/launch_kernel.cuh"
#include "base/portable.hpp"
#include "ptx/grid.cuh"

namespace moesaic::peer {

inline int sms_for(Device gpu, const Launch& launch) {
  const int all = properties_of(gpu).sm_count;
  return std::min(launch.max_sms.value_or(all), all);
}

/// Deals rows out to the warps of at most one block an SM. A few rows are cut into parts and go to many small blocks.
struct Spread {
  int rows;
  int parts;
  int blocks;
  int warps;  ///< in a block

  /// Rows are cut until each warp has about so many `turns`.
  static Spread of(std::int64_t rows, std::int64_t max_parts, int max_warps, Device gpu, const Launch& launch,
                   int turns = 1) {
    const std::int64_t sms = sms_for(gpu, launch);
    const auto parts =
        std::clamp<std::int64_t>(turns * sms * max_warps / std::max<std::int64_t>(rows, 1), 1, max_parts);
    const std::int64_t items = std::max<std::int64_t>(rows * parts, 1);
    return {static_cast<int>(rows), static_cast<int>(parts), static_cast<int>(std::min(items, sms)),
            static_cast<int>(std::min<std::int64_t>(ceil_div(items, sms), max_warps))};
  }

  [[nodiscard]] Grid grid() const { return {dim3(blocks), dim3(32 * warps)}; }

  /// For a count that only the device knows.
  [[nodiscard]] __device__ Spread first_rows(int count) const { return {min(count, rows), parts, blocks, warps}; }

  /// Calls `visit(row, part)` for each of this warp's items.
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
#pragma unroll 1
    for (int item = ptx::warp() * blocks + static_cast<int>(blockIdx.x); item < rows * parts; item += blocks * warps) {
      visit(item / parts, item % parts);
    }
  }
};

}  // namespace moesaic::peer
