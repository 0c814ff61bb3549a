#pragma once

#include <map>
#include <string_view>

#include "message.hpp"
#include "moesaic/block.hpp"

namespace moesaic::shim {

using Commands = std::map<std::string_view, Json (*)(const Argument&, Reply&)>;

Block read_block(const Argument& from);

}  // namespace moesaic::shim
