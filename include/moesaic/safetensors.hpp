#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "moesaic/tensor.hpp"

namespace moesaic {

/// What a file's header says of one tensor.
struct StoredTensor {
  std::string name;
  std::string_view type;       ///< as the format spells it: "BF16"
  std::optional<DType> dtype;  ///< absent for types that no MoE block uses, such as BOOL
  std::vector<std::int64_t> shape;
  std::uint64_t offset = 0;  ///< from the start of the data
  std::uint64_t bytes = 0;
};

/// A safetensors file, mapped into memory. Opening reads and checks the header alone.
class SafetensorsFile {
 public:
  /// Throws ValueError, naming the file and the cause, if it is missing, cut short or something else.
  explicit SafetensorsFile(const std::filesystem::path& path);

  /// In order of name.
  [[nodiscard]] std::span<const StoredTensor> tensors() const { return tensors_; }
  /// Null if there is none of that name.
  [[nodiscard]] const StoredTensor* find(std::string_view name) const;
  /// A read-only host view that keeps the mapping alive, or a copy if the file holds the tensor unaligned.
  [[nodiscard]] Buffer read(std::string_view name) const;
  /// The bytes where they lie, which may be unaligned. Valid while this object lives; touches none of them.
  [[nodiscard]] Tensor view(std::string_view name) const;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
  std::shared_ptr<void> mapping_;
  std::uint64_t data_offset_ = 0;
  std::vector<StoredTensor> tensors_;
};

struct NamedTensor {
  std::string name;
  Tensor tensor;  ///< on any device, with any strides
};

/// Writes the whole file or none of it: after a failure, whatever was at `path` is still there.
void write_safetensors(const std::filesystem::path& path, std::span<const NamedTensor> tensors);

/// Text from a file or a user, with control characters and invalid UTF-8 escaped, so that a terminal only shows it.
std::string printable(std::string_view text);

}  // namespace moesaic
