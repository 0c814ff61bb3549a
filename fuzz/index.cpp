#include "harness.hpp"

namespace moesaic::fuzz {

void read(std::string_view input) {
  static const DemoFolder folder("shard");
  test::write_file(folder / "model.safetensors.index.json", input);
  const Checkpoint checkpoint(folder.path());
  for (const std::string& shard : checkpoint.files({0})) {
    const std::string path = (folder / shard).lexically_normal();
    require<std::logic_error>(path.starts_with(folder.path().native() + '/'), "{:?} is outside the folder", shard);
  }
  describe(checkpoint);
}

}  // namespace moesaic::fuzz
