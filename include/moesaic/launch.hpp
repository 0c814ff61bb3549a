#pragma once

#include <optional>

#include "moesaic/tensor.hpp"

namespace moesaic {

/// How a GPU call is cut into tasks. It changes the time and never the output's bits.
struct Schedule {
  int tile_rows = 0;      ///< weight rows in a tile: 64, 128 or 256
  int tile_width = 0;     ///< most tokens in a tile; if too many for one thread block, a pair shares it
  int blocks_per_sm = 0;  ///< thread blocks that share an SM
  int task_kib = 0;       ///< a task takes further tiles until it reads this many KiB of weights
  int slabs = 0;          ///< parts that the output columns are summed in; more are used where memory demands it

  bool operator==(const Schedule&) const = default;
};

struct Launch {
  Stream stream = nullptr;
  /// Lets our kernels start while the one before them drains. Safe beside kernels that know nothing of it.
  bool dependent = true;
  /// Replaces the saved or default choice.
  std::optional<Schedule> schedule{};
  /// Keeps the experts' kernel to so many SMs, or two if that is 1, and leaves the rest to other streams.
  std::optional<int> max_sms{};
};

}  // namespace moesaic
