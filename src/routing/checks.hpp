#pragma once

#include <cstdint>

#include "moesaic/router.hpp"

namespace moesaic::routing {

/// Throws unless `router` can route these logits, which are [token_count, E], on `device`.
void check_logits(const Router& router, const Tensor& logits, std::int64_t token_count, Device device);

void check_tokens(const Router& router, const Tokens& tokens, std::int64_t token_count, Device device);

/// One int32, as a scalar or of shape [1].
void check_token_count(const Tensor& count, Device device);

}  // namespace moesaic::routing
