#pragma once

#include "hopper/parameters.cuh"

/// The small kernels around the main one.
namespace moesaic::hopper {

/// x in any of its forms, and the copy of it that the first GEMM can read.
struct Staging {
  Rows source;
  DType dtype;      ///< u8 for E2M1
  Strided scales;   ///< absent for 16-bit x
  int scale_shift;  ///< log2 of the channels that share a scale
  const float* global_scale;
  int tokens;
  int hidden;

  Rows target;
  float* target_scales;
  int target_channels;
  DType operand;
  const float* static_scale;
  bool power_of_two_scales;
};

void load_passes();

/// Does whichever of these the arrangement leaves to kernels of their own: staging x, and sorting into `p.plan`.
void stage_and_sort(const Parameters& p, const Staging& staging, const Arrangement& arrangement, int* histograms,
                    const Launch& launch);

}  // namespace moesaic::hopper
