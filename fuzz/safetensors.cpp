#include <algorithm>
#include <charconv>

#include "harness.hpp"

namespace moesaic::fuzz {
namespace {

/// In a valid header, the largest number is nearly always where the data ends.
std::uint64_t likely_data_bytes(std::string_view header) {
  constexpr std::uint64_t kMost = 1 << 20;
  std::uint64_t largest = 0;
  for (std::size_t start = 0; start < header.size(); ++start) {
    std::uint64_t number = 0;
    std::from_chars(header.data() + start, header.data() + header.size(), number);
    if (number <= kMost) largest = std::max(largest, number);
  }
  return largest;
}

/// Few mutations of a whole file keep its lengths right, so a bare header gets a length and data to suit it.
std::string file_of(std::string_view input) {
  if (!input.starts_with('{')) return std::string(input);
  const std::uint64_t length = input.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length)
      .append(input)
      .append(likely_data_bytes(input), '\0');
}

}  // namespace

void read(std::string_view input) {
  static const DemoFolder folder;
  const std::string bytes = file_of(input);
  test::write_file(folder / "model.safetensors", bytes);
  const SafetensorsFile file(folder / "model.safetensors");
  for (const StoredTensor& tensor : file.tensors()) {
    // AddressSanitizer does not know where a mapped file ends.
    require<std::logic_error>(tensor.offset + tensor.bytes < bytes.size(), "{:?} is outside the file", tensor.name);
    require<std::logic_error>(file.read(tensor.name).bytes() == tensor.bytes, "{:?} changed its size", tensor.name);
  }
  describe(Checkpoint(folder.path()));
}

}  // namespace moesaic::fuzz
