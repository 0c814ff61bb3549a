#pragma once

#include "formats/codec/dense.hpp"
#include "formats/codec/fp4.hpp"
#include "formats/codec/int4.hpp"
#include "formats/codec/mxfp4_as_fp8.hpp"
#include "formats/codec/mxfp8.hpp"
#include "moesaic/experts.hpp"

namespace moesaic::codec {

/// Calls `visit` with the codec that serves `spec`. E4M3 cannot hold the weights of NVFP4 or INT4, so their W4A8 modes
/// run in BF16 too.
template <class Visitor>
auto with_codec(const ExpertsSpec& spec, Visitor&& visit) {
  switch (spec.format) {
    case Format::bf16:
      return visit(Bf16{});
    case Format::fp16:
      return visit(Fp16{});
    case Format::fp8_tensor:
    case Format::fp8_channel:
      return visit(Fp8{});
    case Format::fp8_block:
      return visit(Fp8Block{});
    case Format::mxfp8:
      return visit(Mxfp8{});
    case Format::mxfp4:
      return spec.math == Math::fp8 ? visit(Mxfp4AsFp8{}) : visit(Mxfp4{});
    case Format::nvfp4:
      return spec.group == 16 ? visit(Nvfp4{}) : visit(Nvfp4By32{});
    case Format::int4:
      break;
  }
  if (spec.math == Math::fp16) return visit(Int4Fp16{});
  return spec.scale_dtype == DType::fp16 ? visit(Int4Mixed{}) : visit(Int4Bf16{});
}

}  // namespace moesaic::codec
