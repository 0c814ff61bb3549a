#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <string>
#include <vector>

namespace moesaic {

/// "0-2, 5", for rising numbers.
inline std::string ranges_text(const std::vector<int>& numbers) {
  std::vector<std::string> ranges;
  for (auto first = numbers.begin(); first != numbers.end();) {
    auto last = std::adjacent_find(first, numbers.end(), [](int a, int b) { return b != a + 1; });
    if (last == numbers.end()) --last;
    ranges.push_back(first == last ? std::to_string(*first) : fmt::format("{}-{}", *first, *last));
    first = last + 1;
  }
  return fmt::to_string(fmt::join(ranges, ", "));
}

}  // namespace moesaic
