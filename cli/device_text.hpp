#pragma once

#include <string>

#include "moesaic/bench.hpp"

namespace moesaic::cli {

/// "cuda:0 (NVIDIA H100 80GB HBM3)" or "cpu".
inline std::string device_text(Device device) {
  return device.is_cuda() ? name_of(device) + " (" + bench::hardware_name(device) + ")" : name_of(device);
}

}  // namespace moesaic::cli
