#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "checkpoint/layout.hpp"
#include "checkpoint/quantizers.hpp"

namespace moesaic::checkpoint {

/// How the values of a weight matrix share the elements of its tensor.
enum class Packing : std::uint8_t {
  plain,           ///< as `Weights` has them: along the inputs, the first in the lowest bits
  signed_inputs,   ///< likewise, in two's complement
  signed_outputs,  ///< two outputs a byte, in two's complement
  awq,             ///< eight outputs an int32, the even ones in its low half
};

/// One expert's tensors for one projection, with outputs along the rows.
struct StoredProjection {
  Piece data;
  std::optional<Piece> scale{};
  std::optional<Piece> global_scale{};
  std::optional<Piece> zero_point{};  ///< eight outputs an int32
  std::optional<Piece> bias{};
  std::optional<Piece> group_index{};  ///< each input's group
};

/// One projection of a block's experts: works out its encoding from the file headers, and finds each expert's tensors.
class Projection {
 public:
  Projection(Layout layout, const Quantizer& quantizer);

  /// Checks types and shapes, and reads no contents.
  [[nodiscard]] StoredProjection of_expert(int expert) const;
  /// The static scale of an expert's input.
  [[nodiscard]] Piece input_scale(int expert) const;

  /// For errors: "int4 with float16 scales for groups of 128".
  [[nodiscard]] std::string encoding() const;
  [[nodiscard]] Format format() const { return format_; }
  [[nodiscard]] Packing packing() const { return packing_; }
  [[nodiscard]] Extent size() const { return layout_.size; }
  /// Inputs that share a scale, which for int4 may be any number.
  [[nodiscard]] int group() const { return group_; }
  [[nodiscard]] DType data_dtype() const { return data_dtype_; }
  [[nodiscard]] DType scale_dtype() const { return scale_dtype_; }
  [[nodiscard]] bool has_bias() const { return !bias_.empty(); }
  [[nodiscard]] bool has_zero_points() const { return !zero_point_.empty(); }
  [[nodiscard]] bool has_input_scale() const { return has_input_scale_; }
  /// compressed-tensors stores the reciprocal.
  [[nodiscard]] bool global_scale_divides() const { return global_scale_.ends_with("global_scale"); }

 private:
  void find_encoding(const Quantizer& quantizer);
  void find_fp8_format(const Quantizer& quantizer);
  void find_group(const Quantizer& quantizer);
  void refuse_mixed_blocks() const;
  [[nodiscard]] std::string claim_required(std::initializer_list<std::string_view> parts, std::string_view usual) const;
  [[nodiscard]] Extent data_extent() const;
  [[nodiscard]] Extent scale_extent() const;

  Layout layout_;
  Format format_ = Format::bf16;
  Packing packing_ = Packing::plain;
  int group_ = 0;
  DType data_dtype_ = DType::bf16;
  DType scale_dtype_ = DType::fp32;
  bool has_input_scale_ = false;
  // Patterns; empty for a part that this projection does not have.
  std::string data_;
  std::string scale_;
  std::string global_scale_;
  std::string zero_point_;
  std::string bias_;
  std::string group_index_;
  std::string input_scale_;
  std::string input_multiplier_;
};

}  // namespace moesaic::checkpoint
