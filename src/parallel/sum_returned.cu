#include "hopper/combine.cuh"
#include "parallel/all_to_all_kernels.hpp"
#include "peer/link.cuh"
#include "peer/spread.cuh"

namespace moesaic::parallel {
namespace {

constexpr int kMaxWarps = 12;
constexpr int kPieces = 2;
constexpr int kRunColumns = kPieces * hopper::kPieceColumns;

struct Summing {
  peer::Link link;
  peer::Spread spread;
  PlanView plan;
  int rows;
  hopper::Sum sum;
};

__global__ __launch_bounds__(32 * kMaxWarps) void sum_returned_kernel(const __grid_constant__ Summing s) {
  const bool failed = !peer::close_call(s.link);
  s.spread.for_each([&](int token, int part) {
    if (failed) return peer::spoil<uint4>(s.sum.out.row(token), 2 * s.sum.hidden, ptx::lane(), 32);
    const int row = ptx::lane() < s.plan.fan_out ? s.plan.index[token * s.plan.fan_out + ptx::lane()] : -1;
#pragma unroll 1
    for (int column = part * kRunColumns; column < s.sum.hidden; column += s.spread.parts * kRunColumns) {
      const hopper::Run run{token, column, column, s.sum.hidden - column, {row < s.rows ? row : -1, 1.0F}};
      hopper::RunSum<kPieces, ptx::Seen::later>(s.sum, run).run([] { return true; });
    }
  });
}

}  // namespace

void load_sum_kernel() { load_beside_others(sum_returned_kernel); }

void sum_returned(const peer::Link& link, const PlanView& plan, const Tensor& rows, const Tensor& out,
                  const Launch& launch) {
  const auto hidden = static_cast<int>(out.shape[1]);
  const Summing s{
      link,
      peer::Spread::of(plan.tokens, ceil_div(hidden, kRunColumns), kMaxWarps, out.device, launch),
      plan,
      static_cast<int>(rows.shape[0]),
      {hopper::Rows::of(rows), hopper::Rows::of(out), {}, hidden, plan.fan_out, out.dtype == DType::fp16, true}};
  launch_kernel(sum_returned_kernel, s.spread.grid(), launch, s);
}

}  // namespace moesaic::parallel
