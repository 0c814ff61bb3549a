#pragma once

#include "moesaic/tensor.hpp"

namespace moesaic::test {

/// Queues a kernel that keeps `count` SMs to itself for 20 ms.
void occupy_sms(int count, Stream stream);

}  // namespace moesaic::test
