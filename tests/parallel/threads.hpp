#pragma once

#include <functional>
#include <memory>

#include "moesaic/transport.hpp"

namespace moesaic::test {

/// Runs `body` on a thread for each rank, with a transport between them that copies through the host.
void run_ranks(int ranks, const std::function<void(const std::shared_ptr<Transport>&)>& body);

}  // namespace moesaic::test
