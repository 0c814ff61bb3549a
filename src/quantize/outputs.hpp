#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "moesaic/tensor.hpp"

/// From the tensors of a layout, which have no memory, to those that are written.
namespace moesaic::quantization {

/// Throws unless `out` is a contiguous tensor as `layout` describes it. uint8 may stand in for E8M0.
void expect_output(std::string_view name, const Tensor& out, const Tensor& layout);
void expect_output(std::string_view name, const std::optional<Tensor>& out, const std::optional<Tensor>& layout);

/// Gives `layout` memory of its own, and keeps that in `buffers`.
void allocate(Tensor& layout, std::vector<Buffer>& buffers);
void allocate(std::optional<Tensor>& layout, std::vector<Buffer>& buffers);

}  // namespace moesaic::quantization
