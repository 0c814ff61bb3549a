#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "bench/machine.hpp"
#include "bench/random_block.hpp"

namespace moesaic::bench {

/// A run of calls that alternate between layers, each call with its own input and routing. Its device is current.
class Trial {
 public:
  Trial(const Model& model, std::span<const RandomBlock> layers, const Case& call);

  [[nodiscard]] int calls() const { return x_.shape().count; }
  /// Makes one of the calls. A block's trial may also be made with its experts alone.
  void enqueue(int index, Scope scope, Launch launch) const;
  /// All of the calls, back to back.
  [[nodiscard]] Replay record(Scope scope, const Launch& launch) const;
  /// The mean over the calls.
  [[nodiscard]] Work work(Scope scope) const;

  /// Replaces every input in place, so that nothing an earlier run left behind can pass for a result.
  void draw_inputs(std::uint64_t seed) const;
  /// Replays over an output of NaN, and returns a random weighted sum of each row of the last call's.
  [[nodiscard]] std::vector<float> replay_for_checksums(const Replay& replay) const;
  /// Of the last call's output.
  [[nodiscard]] double worst_row_error(std::span<const std::int32_t> rows) const;

 private:
  [[nodiscard]] const RandomBlock& layer(int index) const { return layers_[index % layers_.size()]; }

  const Model& model_;
  std::span<const RandomBlock> layers_;
  Case case_;
  Device device_;
  Matrices x_;                         ///< 16-bit, one matrix a call
  std::optional<Matrices> quantized_;  ///< what the routed experts read in its place
  Buffer ids_;                         ///< [calls, T, k]
  Buffer gates_;
  Matrices out_;
  std::vector<Buffer> unreduced_;  ///< rows, gates and index, if the case asks for them
  Workspace workspace_;
};

/// `count` of the rows, or all of them, evenly spread from the first to the last.
std::vector<std::int32_t> spread_rows(int rows, int count);

}  // namespace moesaic::bench
