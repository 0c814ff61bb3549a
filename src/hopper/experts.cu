#include <bit>
#include <limits>

#include "base/launch_kernel.cuh"
#include "formats/codec/codecs.hpp"
#include "hopper/combine.cuh"
#include "hopper/experts.hpp"
#include "hopper/kernel.hpp"
#include "hopper/passes.cuh"
#include "hopper/planning.hpp"
#include "routing/backends.hpp"

namespace moesaic::hopper {
namespace {

constexpr int kFinalizeWarps = 8;

Kernel kernel_of(const ExpertsSpec& spec, Variant variant) {
  return codec::with_codec(spec, [&]<class Codec>(Codec) { return experts_kernel_for<Codec>(variant); });
}

template <class T = std::byte>
T* scratch_at(const ExpertsCall& call, std::size_t offset) {
  return reinterpret_cast<T*>(static_cast<std::byte*>(call.scratch.data) + offset);
}

bool needs_staging(const ExpertsCall& call, const SlotLayout& layout) {
  const Tensor* x = std::get_if<Tensor>(&call.x);
  if (x == nullptr || static_cast<std::uint64_t>(x->strides[0]) > std::numeric_limits<std::int32_t>::max()) return true;
  return !layout.is_fp8() && (x->dtype != layout.operand || call.spec.static_scales);
}

Choices choices_of(const ExpertsCall& call, const CallShape& shape) {
  using enum Choices::Source;
  return {
      .ids = Strided::of(call.ids),
      .gates = Strided::of(call.gates),
      .shared_gates = call.shared && call.shared->gates ? static_cast<const float*>(call.shared->gates->data) : nullptr,
      .expert_map = Strided::of(call.expert_map),
      .map_size = call.expert_map ? call.expert_map->shape[0] : 0,
      .token_count = call.token_count,
      .first_token = call.first_token,
      .status = call.status,
      .pairs = shape.pairs(),
      .top_k = call.top_k,
      .per_token = Divisor::of(shape.choices),
      .experts = call.spec.experts,
      .first_expert = call.spec.first_expert,
      .total_experts = call.spec.total_experts,
      .packed = call.packed_ids,
      .source = call.delivery != nullptr ? inbox : (call.scatters() ? batches : ids),
      .batches = RowCounts::of(call.batches),
      .inbox = call.delivery != nullptr ? Inbox{*call.delivery, Divisor::of(call.delivery->link.ranks)} : Inbox{}};
}

Sum sum_of(const ExpertsCall& call, const Arrangement& arrangement, int per_token) {
  Rows y{scratch_at(call, arrangement.scratch.y), 2 * std::int64_t{arrangement.y_columns}};
  if (call.unreduced) {
    y = Rows::of(call.unreduced->rows);
    y.data += call.first_row * y.stride;
  }
  if (call.scatters()) y = Rows::of(call.out);
  const DType dtype = call.out ? call.out->dtype : call.unreduced->rows.dtype;
  Sum sum{y,
          Rows::of(call.out),
          Rows::of(call.addend),
          call.spec.hidden,
          per_token,
          dtype == DType::fp16,
          call.spec.gates_on_input,
          arrangement.polled,
          arrangement.discards};
  if (const peer::Delivery* delivery = call.delivery; delivery != nullptr) {
    sum.y = {delivery->returned, 2 * sum.hidden};
    sum.per_token = delivery->returns;
    sum.polled = delivery->marked;
    sum.discards = sum.discards && sum.hidden % kLineColumns == 0;
  }
  return sum;
}

int scale_shift_of(InputFormat format) {
  switch (format) {
    case InputFormat::fp8_block:
      return 7;
    case InputFormat::mxfp8:
      return 5;
    case InputFormat::nvfp4:
      return 4;
    default:
      return 31;
  }
}

/// Selects experts now, unless the kernel can.
FusedRouting select_or_defer(const ExpertsCall& call, const Arrangement& arrangement) {
  if (!call.selection) return {};
  const std::optional<routing::LaneMap> map = routing::LaneMap::of(*call.selection);
  if (arrangement.local_sort && call.tokens <= FusedRouting::kMaxTokens && map && map->is_small()) {
    const bool rehearses = map->vectors && 32 * call.tokens < arrangement.geometry.threads();
    return {call.tokens, *map, *call.selection, rehearses ? call.storage.data : nullptr};
  }
  routing::choose(*call.selection, {*call.ids, *call.gates}, call.launch);
  return {};
}

void read_staged(Parameters& p, Rows rows, Rows scales) {
  p.x = rows;
  p.x_row_bytes = x_row_bytes(p.layout);
  p.x_scales = p.layout.is_fp8() ? reinterpret_cast<float*>(scales.data) : nullptr;
  p.x_scale_stride = static_cast<int>(scales.stride / sizeof(float));
}

Parameters parameters_of(const ExpertsCall& call, const SlotLayout& layout, const CallShape& shape,
                         const Arrangement& arrangement, const Staging& staging) {
  const ScratchLayout& scratch = arrangement.scratch;
  const auto operand = [&](std::size_t rows, std::size_t scales) {
    return Operand{{scratch_at(call, rows), static_cast<std::uint32_t>(arrangement.max_rows * codec::kAtomBytes)},
                   scratch_at<float>(call, scales)};
  };
  Parameters p{.layout = layout,
               .shared = arrangement.shared,
               .tasks = arrangement.tasks,
               .cut = arrangement.cut,
               .team = arrangement.team,
               .by_cell = {arrangement.by_cell[0], arrangement.by_cell[1]},
               .choices = choices_of(call, shape),
               .sum = sum_of(call, arrangement, shape.choices),
               .slots = static_cast<const std::byte*>(call.storage.data),
               .slot_stride = call.storage.strides[0],
               .shared_slot = call.shared ? static_cast<const std::byte*>(call.shared->slot) : nullptr,
               .activation = call.spec.activation,
               .static_scales = call.spec.static_scales,
               .power_of_two_scales = staging.power_of_two_scales,
               .x = staging.source,
               .x_row_bytes = 2 * call.spec.hidden,
               .x_fp16 = staging.dtype == DType::fp16,
               .permuted = arrangement.permuted,
               .operands = {operand(scratch.x, scratch.x_scales), operand(scratch.h, scratch.h_scales)},
               .counters = static_cast<Counters*>(call.counters.data),
               .local_sort = arrangement.local_sort,
               .plan = {scratch_at<int>(call, scratch.progress), scratch_at<Tile>(call, scratch.tiles),
                        scratch_at<int>(call, scratch.entries), scratch_at<Target>(call, scratch.targets)},
               .progress = scratch_at<Progress>(call, scratch.progress + sizeof(int)),
               .head_start = arrangement.head_start};
  if (const peer::Delivery* delivery = call.delivery; delivery != nullptr) {
    read_staged(p, {delivery->rows, delivery->row_pitch}, {delivery->rows + x_row_bytes(layout), delivery->row_pitch});
  } else if (arrangement.staged) {
    read_staged(p, {scratch_at(call, scratch.x), x_row_bytes(layout)},
                {scratch_at(call, scratch.x_scales), std::int64_t{sizeof(float)} * layout.gemms[kFirstGemm].blocks});
  }
  if (call.unreduced) {
    p.unreduced = {static_cast<std::int32_t*>(call.unreduced->index.data),
                   static_cast<float*>(call.unreduced->gates.data), call.first_row, call.spec.gates_on_input,
                   arrangement.local_sort};
  }
  return p;
}

__global__ __launch_bounds__(32 * kFinalizeWarps) void finalize_rows(const __grid_constant__ Sum sum, Strided index,
                                                                     Strided gates, int tokens, int rows) {
  ptx::allow_next_kernel();
  ptx::wait_for_previous_kernel();
  const int token = static_cast<int>(blockIdx.x) * kFinalizeWarps + ptx::warp();
  if (token >= tokens) return;
  const int choice = min(ptx::lane(), sum.per_token - 1);
  const std::int64_t row = index.integer(token, choice);
  const bool present = ptx::lane() < sum.per_token && row >= 0 && row < rows;
  const Target target{present ? static_cast<int>(row) : -1, gates.real(token, choice)};
  const int column = static_cast<int>(blockIdx.y) * kPieceColumns;
  const Run run{token, column, column, sum.hidden - column, target};
  RunSum<1, ptx::Seen::later>(sum, run).run([] { return true; });
}

}  // namespace

Staging Staging::of(const ExpertsCall& call, const SlotLayout& layout) {
  const Quantized* quantized = std::get_if<Quantized>(&call.x);
  const Tensor& source = quantized != nullptr ? quantized->data : std::get<Tensor>(call.x);
  Staging staging{.source = Rows::of(source),
                  .dtype = source.dtype,
                  .tokens = call.tokens,
                  .hidden = call.spec.hidden,
                  .batches = RowCounts::of(call.batches),
                  .target_channels = layout.gemms[kFirstGemm].blocks * layout.depth,
                  .operand = layout.operand,
                  .power_of_two_scales = call.spec.has_power_of_two_scales()};
  if (call.spec.static_scales) staging.static_scale = &static_cast<const SlotHeader*>(call.storage.data)->x_scale;
  if (quantized != nullptr) {
    staging.scales = Strided::of(quantized->scale);
    staging.scale_shift = scale_shift_of(quantized->format);
    if (quantized->global_scale) staging.global_scale = static_cast<const float*>(quantized->global_scale->data);
  }
  return staging;
}

void prepare(const ExpertsSpec& spec, Device /*device*/) {
  for (const Variant variant : {Variant::narrow, Variant::narrow_scattering, Variant::wide}) {
    check_cuda(
        cudaFuncSetAttribute(kernel_of(spec, variant), cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes),
        "load a kernel");
  }
  load_beside_others(kernel_of(spec, Variant::narrow_scattering));
  load_passes();
}

void run_experts(const ExpertsCall& call) {
  const ExpertsSpec& spec = call.spec;
  const SlotLayout layout = SlotLayout::of(spec);
  Gpu gpu = Gpu::of(call.storage.device);
  const bool limited = call.launch.max_sms.value_or(gpu.sm_count) < gpu.sm_count;
  if (limited) gpu.sm_count = *call.launch.max_sms;
  const int shared = call.shared ? 1 : 0;
  CallShape shape{.tokens = call.tokens,
                  .choices = call.top_k + shared,
                  .buckets = spec.experts + shared,
                  .staged = needs_staging(call, layout),
                  .unreduced = call.unreduced || call.scatters(),
                  .sparse = call.scatters(),
                  .delivered = call.delivery != nullptr};
  if (shape.delivered && call.delivery->sums) shape.summed_tokens = call.delivery->own_tokens;
  const Schedule schedule =
      call.launch.schedule ? *call.launch.schedule : default_schedule({spec, call.scheduled_tokens(), call.top_k, gpu});
  // Blocks that could share an SM spread out if others are free.
  const int blocks = gpu.sm_count * (limited ? 1 : schedule.blocks_per_sm);
  const Arrangement arrangement = arrange(spec, layout, shape, schedule, blocks);
  const Staging staging = Staging::of(call, layout);
  Parameters p = parameters_of(call, layout, shape, arrangement, staging);
  p.routing = select_or_defer(call, arrangement);

  stage_and_sort(p, staging, arrangement, scratch_at<int>(call, arrangement.scratch.histograms), call.launch);
  const Grid grid{dim3(arrangement.blocks), dim3(arrangement.geometry.threads()),
                  static_cast<std::size_t>(p.shared.bytes), static_cast<unsigned>(arrangement.team)};
  const Variant narrow = call.scatters() ? Variant::narrow_scattering : Variant::narrow;
  launch_kernel(kernel_of(spec, arrangement.geometry.is_wide() ? Variant::wide : narrow), grid, call.launch, p);
}

void finalize(const Unreduced& parts, const Tensor& out, const Launch& launch) {
  const int tokens = static_cast<int>(out.shape[0]);
  const int hidden = static_cast<int>(out.shape[1]);
  const Sum sum{Rows::of(parts.rows),     Rows::of(out), {}, hidden, static_cast<int>(parts.index.shape[1]),
                out.dtype == DType::fp16, false};
  const Grid grid{dim3(ceil_div(tokens, kFinalizeWarps), ceil_div(hidden, kPieceColumns)), dim3(32 * kFinalizeWarps)};
  launch_kernel(finalize_rows, grid, launch, sum, Strided::of(parts.index), Strided::of(parts.gates), tokens,
                static_cast<int>(parts.rows.shape[0]));
}

}  // namespace moesaic::hopper
