#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "moesaic/bench.hpp"
#include "moesaic/limits.hpp"

/// Finds the fastest schedules of a layer by trying them. Nothing here starts by itself, and no choice changes a bit of
/// any output.
namespace moesaic::tuning {

/// For calls of up to `tokens` tokens, and of more than the choice before it covers.
struct Choice {
  int tokens = 0;
  std::optional<Schedule> schedule{};  ///< absent where none beat the default by more than noise
  double us = 0;
  double default_us = 0;

  bool operator==(const Choice&) const = default;
};

/// Called before the first token count, and after each.
using Progress = std::function<void(int done, int total)>;

/// Times every candidate at 1, 2, 4, ... `max_tokens` tokens and adds the choices to `saved_file`. This process uses
/// them at once, and later ones from their start; graphs that are already captured keep what they have.
std::vector<Choice> tune(const bench::Model& model, Device gpu, int max_tokens = limits::kChunkTokens,
                         const Progress& progress = {});

/// $MOESAIC_TUNING_FILE, else moesaic/tuning.json in $XDG_CACHE_HOME or ~/.cache. Empty if there is no such place.
std::filesystem::path saved_file();

/// All that the file holds, as lines of text that are safe to print.
std::string describe_saved();
/// A line for each choice.
std::string describe(const std::vector<Choice>& choices);
/// Its fields in order: "128,64,2,32,1".
std::string describe(const Schedule& schedule);

}  // namespace moesaic::tuning
