#pragma once

#include <optional>
#include <string>
#include <vector>

#include "moesaic/bench.hpp"
#include "moesaic/checkpoint.hpp"
#include "moesaic/limits.hpp"

/// One function a command, and its arguments. Input that cannot be used is an exception.
namespace moesaic::cli {

void inspect(const std::string& checkpoint);

struct RunArguments {
  std::string checkpoint;
  LayerId layer;
  std::string input;
  std::string output;
  std::optional<std::string> expected{};
  std::optional<Device> device{};
  std::optional<Math> math{};
};

void run(const RunArguments& arguments);

/// What to measure besides time and error.
struct Extras {
  bool candidates = false;
  bool overheads = false;
};

struct BenchArguments {
  /// Models, or "yardstick" and then words that choose among its cells.
  std::vector<std::string> words{};
  std::vector<Format> formats{};
  std::vector<int> tokens{};
  std::vector<Schedule> schedules{};
  bench::Variant variant{};
  bench::Case call{};
  Extras extras{};
  int checked_rows = bench::Layers::kCheckedRows;
  std::optional<bench::Ceilings> ceilings{};
  std::optional<Device> device{};
  bool json = false;
};

void benchmark(const BenchArguments& arguments);

struct TuneArguments {
  std::optional<std::string> model{};  ///< absent to print what is saved
  bench::Variant variant{};
  int max_tokens = limits::kChunkTokens;
  std::optional<Device> device{};
};

void tune(const TuneArguments& arguments);

}  // namespace moesaic::cli
