#pragma once

#include <cstddef>

#include "hopper/multiply.cuh"

/// From a warpgroup's accumulators to h or Y: scales, bias, activation and rounding, all in registers.
namespace moesaic::hopper {

template <class C>
class Epilogue {
 public:
  /// Made before the main loop, which then hides these loads. Each lane fetches one value and shuffles share them,
  /// because the loop has no registers to spare. A panel past the last yields zeros.
  __device__ Epilogue(const Parameters& p, const Task& task, int panel) : p_(p), task_(task), panel_(panel) {
    const MatrixLayout& matrix = p.layout.gemms[task.gemm()];
    const auto row_value = [&](std::size_t offset, float absent) {
      if (offset == 0 || panel >= matrix.panels) return absent;
      return reinterpret_cast<const float*>(task.slot +
                                            offset)[panel * codec::kPanelRows + threadIdx.x % codec::kWarpgroup];
    };
    header_ = reinterpret_cast<const float*>(task.slot)[ptx::lane() % 8];
    row_scale_ = row_value(matrix.row_scales, 1.0F);
    bias_ = row_value(matrix.biases, 0.0F);
  }

  /// Y goes straight to global memory: a thread holds four neighbouring channels of each of its tokens.
  __device__ __forceinline__ void store_y(Accumulators<C>& totals) const {
    scale_and_bias(totals, kDown, kDown);
    const int channel = panel_ * codec::kPanelRows + 4 * codec::quad();
    if (channel >= p_.sum.hidden) return;
    const int slab_columns = p_.tasks.slab_row_tiles * C::kConsumers * codec::kPanelRows;
    std::byte* target =
        p_.sum.y.row(task_.tile.first_row + first_token()) + 2 * (channel - (task_.range.slab & ~1) * slab_columns);
    if (p_.sum.fp16) {
      store_rows<true>(totals, target);
    } else {
      store_rows<false>(totals, target);
    }
  }

  /// Leaves h in cell 0, or in both cells if the expert is not gated.
  __device__ __forceinline__ void activate(Accumulators<C>& totals) const {
    if (p_.sum.unit_gates) apply_gates(totals);
    scale_and_bias(totals, p_.layout.gated ? kGate : kUp, kUp);
    const ActivationParameters parameters{header(offsetof(SlotHeader, alpha)), header(offsetof(SlotHeader, beta)),
                                          header(offsetof(SlotHeader, limit))};
    if (p_.activation != ActivationKind::silu || !p_.layout.gated) return activate_in_runs(totals, parameters);
    for_each_token([&](int i, int /*token*/) {
#pragma unroll
      for (int j = i; j < i + 4; j += 2) {
        totals[0][j] = gate_factor(ActivationKind::silu, totals[0][j], parameters) *
                       up_factor(ActivationKind::silu, totals[1][j], parameters);
      }
    });
  }

  /// Writes one cell of h as `atom` of the rows from `first_row`, which is a multiple of 8.
  __device__ __forceinline__ void store_h(const float* values, const AtomRows& rows, int atom, int first_row) const {
    float limit = INFINITY;
    if (C::Codec::kSaturates && p_.static_scales) limit = kE4m3Max * header(offsetof(SlotHeader, h_scale));
    const int tokens = task_.tile.rows - first_token();
    std::byte* targets[2];
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      targets[odd] =
          reinterpret_cast<std::byte*>(rows.piece(first_row + first_token() + odd, 8 * atom + codec::quad() / 4)) +
          codec::quad() % 4 * 4;
    }
    for_each_token([&](int i, int token) {
      const auto value = [&](int half) {
        return C::Codec::kSaturates ? clip(values[i + 2 * half], limit) : values[i + 2 * half];
      };
      if (token < tokens) {
        *reinterpret_cast<std::uint32_t*>(targets[token % 2] + token / 8 * 8 * codec::kAtomBytes) =
            round_pair(value(0), value(1), C::Codec::kOperand == DType::fp16);
      }
    });
  }

 private:
  static constexpr int kRun = C::kWide ? 8 : 4;

  static __device__ int first_token() { return ptx::not_hoisted(static_cast<int>(threadIdx.x % 4 * 2)); }

  [[nodiscard]] __device__ float header(std::size_t offset) const {
    return __shfl_sync(ptx::kWholeWarp, header_, static_cast<int>(offset / sizeof(float)));
  }

  /// Calls `visit(i, token)`, where a cell's halves are at i and i + 2, and tokens count from `first_token`.
  template <class Visit>
  __device__ __forceinline__ void for_each_token(Visit visit) const {
    const int rows = task_.tile.rows;
#pragma unroll
    for (int token = 0; token < C::kMaxWidth; token += 8) {
      if (token > 0 && token % (2 * C::kGeometry.width_step) == 0 && token >= rows) break;
      visit(token / 2, token);
      visit(token / 2 + 1, token + 1);
    }
  }

  __device__ __forceinline__ void apply_gates(Accumulators<C>& totals) const {
    const Plan plan = plan_of<C>(p_);
    for_each_token([&](int i, int token) {
      const int entry = task_.tile.first_entry + min(first_token() + token, task_.tile.rows - 1);
      const float gate = plan.targets[plan.entries[entry]].gate;
#pragma unroll
      for (int row = 0; row < 4; ++row) totals[row / 2][i + row % 2 * 2] *= gate;
    });
  }

  __device__ __forceinline__ void scale_and_bias(Accumulators<C>& totals, Projection first, Projection second) const {
    constexpr bool kUnscaled = !C::Codec::kInRegisters && (!C::kFp8 || C::Codec::kBlockScales);
    if (kUnscaled && p_.layout.gemms[kFirstGemm].biases == 0) return;
    float scales[4];
    float biases[4];
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      const float tensor_scale =
          header(offsetof(SlotHeader, tensor_scale) + sizeof(float) * (row < 2 ? first : second));
      scales[row] = __shfl_sync(ptx::kWholeWarp, row_scale_, row, 4) * tensor_scale * C::Codec::kOutputScale;
      biases[row] = __shfl_sync(ptx::kWholeWarp, bias_, row, 4);
    }
    for_each_token([&](int i, int /*token*/) {
#pragma unroll
      for (int row = 0; row < 4; ++row) {
        float& value = totals[row / 2][i + row % 2 * 2];
        value = fmaf(value, scales[row], biases[row]);
      }
    });
  }

  /// Unrolling every activation would triple the kernel. Registers cannot be indexed, so they rotate past one copy.
  __device__ __forceinline__ void activate_in_runs(Accumulators<C>& totals, ActivationParameters parameters) const {
    constexpr int kCount = C::kMaxWidth / 2;
#pragma unroll 1
    for (int token = 0; token < C::kMaxWidth; token += 2 * kRun) {
      float run[2][kRun];
#pragma unroll
      for (int i = 0; i < 2 * kRun; ++i) run[i / kRun][i % kRun] = totals[i / kRun][i % kRun];
      if (token < task_.tile.rows) activate_run(run, parameters);
#pragma unroll
      for (int i = 0; i < 2 * kCount; ++i) {
        const int next = i % kCount + kRun;
        totals[i / kCount][i % kCount] = next < kCount ? totals[i / kCount][next] : run[i / kCount][next - kCount];
      }
    }
  }

  template <int kKind = 0>
  __device__ __forceinline__ void activate_run(float (&run)[2][kRun], ActivationParameters parameters) const {
    constexpr auto kind = static_cast<ActivationKind>(kKind);
    if constexpr (kind != ActivationKind::situ) {
      if (p_.activation != kind) return activate_run<kKind + 1>(run, parameters);
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      run[0][i] =
          gate_factor(kind, run[0][i], parameters) * (p_.layout.gated ? up_factor(kind, run[1][i], parameters) : 1.0F);
      run[1][i] = gate_factor(kind, run[1][i], parameters);
    }
  }

  template <bool kFp16>
  __device__ __forceinline__ void store_rows(const Accumulators<C>& totals, std::byte* target) const {
    const int tokens = task_.tile.rows - first_token();
    const auto stride = static_cast<std::uint32_t>(ptx::not_hoisted(static_cast<int>(p_.sum.y.stride)));
    for_each_token([&](int i, int token) {
      if (token < tokens) {
        *reinterpret_cast<uint2*>(target + std::uint64_t{stride} * token) = {
            round_pair(totals[0][i], totals[0][i + 2], kFp16), round_pair(totals[1][i], totals[1][i + 2], kFp16)};
      }
    });
  }

  const Parameters& p_;
  const Task& task_;
  const int panel_;
  float header_;
  float row_scale_;
  float bias_;
};

}  // namespace moesaic::hopper
