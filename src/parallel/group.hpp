#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "moesaic/parallel.hpp"

namespace moesaic::parallel {

/// What a Parallel and its blocks share. Rank r holds part r % tp of the experts in run r / tp of the slots.
class Group {
 public:
  Group(std::shared_ptr<Transport> transport, ParallelOptions options);

  [[nodiscard]] const ParallelOptions& options() const { return options_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int ranks() const { return ranks_; }
  [[nodiscard]] int run_of(int rank) const { return rank / options_.tp; }
  [[nodiscard]] int runs() const { return ranks_ / options_.tp; }
  [[nodiscard]] int slots_in_run(int experts) const;

  /// Binds the group to `device`, and makes `memory` at least `bytes` long.
  void reserve(Device device, std::size_t bytes, Stream stream);
  /// Starts with a workspace's counters.
  [[nodiscard]] Tensor memory(Device device, std::size_t bytes) const;

  /// Messages may be empty, or between this rank and itself.
  void exchange(std::span<const Message> sends, std::span<const Message> receives, Stream stream, bool blocks = false);
  /// Sends rank r the r-th of equal parts of `values`, and returns what each rank sent here. The host waits.
  std::vector<std::int64_t> trade(std::span<const std::int64_t> values, Stream stream);
  /// Each rank's `values`, one after the other.
  std::vector<std::int64_t> gather(std::span<const std::int64_t> values, Stream stream);

 private:
  std::shared_ptr<Transport> transport_;
  ParallelOptions options_;
  int rank_;
  int ranks_;
  /// The last is the largest. The others stay, since captured graphs may hold their addresses.
  std::vector<Buffer> memories_;
  Buffer traded_;  ///< int64 [2, ranks, kMaxExperts]
};

/// The bytes of a contiguous tensor.
Tensor bytes_of(const Tensor& tensor);

}  // namespace moesaic::parallel
