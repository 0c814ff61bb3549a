#pragma once

#include <optional>
#include <string>
#include <vector>

#include "moesaic/bench.hpp"
#include "yardstick.hpp"

namespace moesaic::cli {

/// One timed case.
struct Cell {
  std::string model;
  ExpertsSpec spec;
  int top_k = 0;
  int tokens = 0;
  bench::Measurement measurement{};
  std::optional<Peer> peer{};
  std::vector<bench::Timing> candidates{};
  std::optional<double> host_us{};
  std::optional<double> packed_bytes_per_us{};

  /// Also if a candidate gave another output than the default.
  [[nodiscard]] bool is_wrong() const;
};

/// A cell's time beside its peer's.
struct Standing {
  double us = 0;  ///< on another GPU than the peers': our distance from the floor, above their floor
  double lead = 0;
  bool on_target = false;
  bool behind = false;
};

struct Report {
  Device device;
  std::optional<bench::Ceilings> ceilings{};  ///< absent on the CPU
  int checked_rows = 0;
  std::vector<Cell> cells{};

  [[nodiscard]] bool is_on_peers_gpu() const;
  /// These need ceilings, and the last two a peer and a block.
  [[nodiscard]] double floor_us(const Cell& cell) const;
  [[nodiscard]] Standing standing(const Cell& cell) const;
  /// What router and shared expert add to the experts' time, beyond what they add to the floor.
  [[nodiscard]] double block_overhead_us(const Cell& cell) const;
};

std::string heading(const Report& report);
std::string line(const Report& report, const Cell& cell);
std::string summary(const Report& report);
std::string to_json(const Report& report);

}  // namespace moesaic::cli
