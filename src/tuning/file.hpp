#pragma once

#include <filesystem>
#include <string>

#include "tuning/table.hpp"

/// The JSON file that holds a Table.
namespace moesaic::tuning {

struct Saved {
  Table table{};
  std::string problem{};  ///< why a file that is there gives no choices
};

/// A file that is absent is empty. One that is damaged, or is no tuning file of this layout, has a problem.
Saved read_saved(const std::filesystem::path& file);

/// The same, with only the entries that were made at `origin`. If all were made elsewhere, that is a problem too.
Saved read_saved(const std::filesystem::path& file, const Origin& origin);

/// Merges an entry into the file, atomically and beside other processes. A file with a problem is first copied aside.
void save(const std::filesystem::path& file, const Entry& entry);

}  // namespace moesaic::tuning
