#include <tuple>

#include "harness.hpp"
#include "tuning/file.hpp"

namespace moesaic::fuzz {
namespace {

/// Only a layer that can exist looks for its choices.
void look_up(const tuning::Entry& entry) {
  const tuning::LayerKey& key = entry.layer;
  const ExpertsSpec spec{.experts = key.experts,
                         .hidden = key.hidden,
                         .intermediate = key.intermediate,
                         .format = key.format,
                         .math = key.math,
                         .group = key.group,
                         .gated = key.gated};
  spec.check();
  for (const tuning::Choice& choice : entry.choices) {
    std::ignore = tuning::find_schedule({entry}, spec, choice.tokens, key.top_k);
  }
}

}  // namespace

void read(std::string_view input) {
  static const test::ScratchFolder folder;
  const std::filesystem::path file = folder / "tuning.json";
  test::write_file(file, input);
  const tuning::Saved saved = tuning::read_saved(file);
  expect_printable(saved.problem);
  if (saved.table.empty()) return;

  tuning::save(file, saved.table.front());
  const std::string problem = tuning::read_saved(file).problem;
  require<std::logic_error>(problem.empty(), "saving damaged the file: {}", problem);
  for (const tuning::Entry& entry : saved.table) look_up(entry);
}

}  // namespace moesaic::fuzz
