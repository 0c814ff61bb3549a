#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "moesaic/tuning.hpp"

/// Saved choices in memory, and the rules for making and finding them.
namespace moesaic::tuning {

/// Where a choice was made. Anywhere else it is a miss.
struct Origin {
  std::string library;  ///< the version
  std::string gpu;
  int sm_count = 0;

  static Origin of(Device gpu);
  bool operator==(const Origin&) const = default;
};

/// What sets a layer's best schedule.
struct LayerKey {
  int experts = 0;
  int total_experts = 0;
  int top_k = 0;
  int hidden = 0;
  int intermediate = 0;
  Format format = Format::bf16;
  Math math = Math::bf16;
  int group = 0;
  bool gated = true;

  static LayerKey of(const ExpertsSpec& spec, int top_k);
  bool operator==(const LayerKey&) const = default;
};

struct Entry {
  Origin origin;
  LayerKey layer;
  std::vector<Choice> choices;  ///< by rising token count

  bool operator==(const Entry&) const = default;
};

using Table = std::vector<Entry>;

/// The token counts to tune at: powers of two, and last the most that one chunk of `max_tokens` holds.
std::vector<int> token_buckets(int max_tokens);

/// The fastest of the timings that gave the right output, of which the first is the default's.
Choice choose(int tokens, std::span<const bench::Timing> timings);

/// Adds an entry. It replaces the choices that it covers, and leaves those for more tokens.
void merge(Table& table, Entry entry);

/// Among entries of one origin: the schedule for such a call, if one is saved and the kernels can run it.
std::optional<Schedule> find_schedule(const Table& table, const ExpertsSpec& spec, int tokens, int top_k);

}  // namespace moesaic::tuning
