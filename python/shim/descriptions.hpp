#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "moesaic/experts.hpp"
#include "moesaic/router.hpp"

/// Operators take a layer as its tensors and a text that describes the rest. The text holds no address, so layers of
/// one shape share a compiled graph.
namespace moesaic::shim {

/// Also names the packed layout, so that a saved program is refused by a build or device that would misread it.
std::string describe(const ExpertsSpec& spec, Device device);
/// Without its tensors.
std::string describe(const Router& router);

class Argument;
Router read_router(const Argument& from);

/// These three cache what they parse.
ExpertsSpec spec_from(std::string_view description);
Experts experts_from(std::string_view description, const Tensor& storage);
Router router_from(std::string_view description, const std::optional<Tensor>& bias, const std::optional<Tensor>& table);

/// For memory that the caller keeps alive.
inline std::optional<Buffer> borrow(const std::optional<Tensor>& tensor) {
  return tensor ? std::optional(Buffer{*tensor, nullptr}) : std::nullopt;
}

}  // namespace moesaic::shim
