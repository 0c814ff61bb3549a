#pragma once

#include <vector>

#include "checkpoint/projection.hpp"
#include "checkpoint/values.hpp"
#include "moesaic/experts.hpp"

namespace moesaic::checkpoint {

/// Turns one expert's stored tensors into the `Weights` that `spec` describes, and refuses values that cannot be used.
/// Weights that are stored as we take them stay views of the file.
class Decoder {
 public:
  /// `zero_offset` is added to each stored zero point.
  Decoder(const ExpertsSpec& spec, int zero_offset, Rounding rounding)
      : spec_(spec), zero_offset_(zero_offset), rounding_(rounding) {}

  /// The result is valid while this object lives.
  Weights decode(const Projection& projection, const StoredProjection& stored);

 private:
  Tensor keep(Buffer buffer);
  Tensor data_of(const Projection& projection, const Piece& data);
  Tensor scale_of(const Projection& projection, const Piece& scale, const Tensor& data);
  Tensor global_scale_of(const Projection& projection, const Piece& scale, const Tensor& data);
  Tensor zero_points_of(const Projection& projection, const Piece& zero_points);
  Tensor regrouped(const Projection& projection, const Tensor& by_stored_group);

  ExpertsSpec spec_;
  int zero_offset_;
  Rounding rounding_;
  std::vector<Buffer> buffers_;
};

}  // namespace moesaic::checkpoint
