#include "harness.hpp"

namespace moesaic::fuzz {

/// The input is config.json, then perhaps a zero byte and hf_quant_config.json.
void read(std::string_view input) {
  static const DemoFolder folder;
  const std::size_t end = input.find('\0');
  test::write_file(folder / "config.json", input.substr(0, end));
  std::filesystem::remove(folder / "hf_quant_config.json");
  if (end != std::string_view::npos) test::write_file(folder / "hf_quant_config.json", input.substr(end + 1));
  describe(Checkpoint(folder / "config.json"));
}

}  // namespace moesaic::fuzz
