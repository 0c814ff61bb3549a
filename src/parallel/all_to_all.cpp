#include "moesaic/all_to_all.hpp"

#include <algorithm>

#include "base/cuda.hpp"
#include "core/backend.hpp"
#include "core/calls.hpp"
#include "parallel/agreement.hpp"
#include "parallel/all_to_all_kernels.hpp"
#include "parallel/offsets.hpp"
#include "parallel/ranks.hpp"

namespace moesaic {
namespace parallel {
namespace {

enum class Step : std::uint8_t { prepare, dispatch, combine };

/// Byte offsets in every rank's memory.
struct AllToAllLayout {
  int fan_out;
  std::size_t counts;
  std::size_t inbox;
  std::size_t returned;
  std::size_t bytes;

  AllToAllLayout(const Group& group, const AllToAllOptions& options)
      : fan_out(std::min(options.top_k, group.runs()) * group.options().tp) {
    require(options.slots >= 1, "slots is {}, but must be at least 1", options.slots);
    expect_top_k(options.top_k);
    expect_width("hidden", options.hidden);
    require(options.token_bytes >= 1 && options.token_bytes <= limits::kMaxTokenBytes,
            "token_bytes is {}, but must be from 1 to {}", options.token_bytes, limits::kMaxTokenBytes);
    require(fan_out <= limits::kMaxReturns, "with top_k {} and tp {} a token goes to {} ranks, but the limit is {}",
            options.top_k, group.options().tp, fan_out, limits::kMaxReturns);
    const std::size_t ranks = group.ranks();
    const std::size_t tokens = group.options().max_tokens;
    Offsets offsets{sizeof(peer::Control)};
    counts = offsets.take(2 * ranks * ranks, sizeof(peer::Letter));
    inbox = offsets.take(1, ranks * tokens * options.token_bytes + limits::kMaxFields * Workspace::kAlignment);
    returned = offsets.take(tokens * fan_out, 2 * static_cast<std::size_t>(options.hidden));
    bytes = offsets.end;
  }
};

}  // namespace

struct AllToAllState {
  std::shared_ptr<Ranks> ranks;
  AllToAllOptions options;
  Device gpu;
  AllToAllLayout layout;
  PeerMemory memory{};

  [[nodiscard]] const Group& group() const { return ranks->group; }

  /// Also checks all that the three calls have in common.
  [[nodiscard]] PlanView view_of(const Plan& plan, const Launch& launch) const {
    expect_array("plan.index", plan.index, DType::i32, {kAnySize, layout.fan_out}, gpu);
    const std::int64_t tokens = plan.index.shape[0];
    expect_array("plan.ranks", plan.ranks, DType::i32, {tokens, layout.fan_out}, gpu);
    expect_array("plan.offsets", plan.offsets, DType::i32, {PlanView::kRows, group().ranks()}, gpu);
    require(tokens <= group().options().max_tokens, "there are {} tokens, but max_tokens is {}", tokens,
            group().options().max_tokens);
    check_max_sms(launch);
    group().throw_if_failed();
    const auto words = [](const Tensor& tensor) { return static_cast<std::int32_t*>(tensor.data); };
    return {words(plan.index), words(plan.ranks), words(plan.offsets), layout.fan_out, static_cast<int>(tokens)};
  }
};

}  // namespace parallel

using parallel::Step;

AllToAll::AllToAll(const Parallel& parallel, const AllToAllOptions& options, Device gpu, Stream stream) {
  parallel::Group& group = parallel.ranks_->group;
  require(gpu.is_cuda(), "an AllToAll needs GPUs, but the device is {}", gpu);
  require_supported(gpu);
  const DeviceGuard guard(gpu);
  group.reserve(gpu, Workspace::kCounterBytes, stream);
  agree_with_options(group,
                     {{"slots", options.slots},
                      {"top_k", options.top_k},
                      {"token_bytes", options.token_bytes},
                      {"hidden", options.hidden}},
                     stream);
  parallel::AllToAllState state{parallel.ranks_, options, gpu, {group, options}};
  const std::string obstacle = state.ranks->peers.obstacle(gpu, true, stream);
  require(obstacle.empty(), "an AllToAll needs peer memory, but {}", obstacle);
  if constexpr (kHasCuda) {
    parallel::load_prepare_kernel();
    parallel::load_moving_kernels();
    parallel::load_sum_kernel();
  }
  state.memory = state.ranks->peers.allocate(gpu, state.layout.bytes, state.layout.inbox, stream);
  state_ = std::make_shared<parallel::AllToAllState>(std::move(state));
}

std::size_t AllToAll::buffer_bytes(const Parallel& parallel, const AllToAllOptions& options) {
  return parallel::AllToAllLayout(parallel.ranks_->group, options).bytes;
}

int AllToAll::fan_out() const { return state_->layout.fan_out; }

void AllToAll::prepare(const Tensor& ids, const Plan& plan, const Launch& launch) const {
  const auto& [ranks, options, gpu, layout, memory] = *state_;
  const parallel::PlanView view = state_->view_of(plan, launch);
  check_routing({ids}, view.tokens, gpu);
  expect_shape("ids", ids, {view.tokens, options.top_k});
  const DeviceGuard guard(gpu);
  if constexpr (kHasCuda) {
    parallel::run_prepare(
        {memory.link_for(std::array<std::int64_t, 1>{static_cast<int>(Step::prepare)}), view, ids, options.slots,
         ceil_div(options.slots, ranks->group.runs()), ranks->group.options().tp, layout.counts},
        launch);
  }
}

std::vector<Tensor> AllToAll::inbox(std::span<const Tensor> fields, std::int64_t capacity) const {
  const auto& [ranks, options, gpu, layout, memory] = *state_;
  require(!fields.empty() && fields.size() <= limits::kMaxFields, "there are {} fields, but there must be 1 to {}",
          fields.size(), limits::kMaxFields);
  require(capacity >= 0 && capacity <= ranks->group.options().max_tokens,
          "the capacity is {} tokens a rank, but must be from 0 to max_tokens, {}", capacity,
          ranks->group.options().max_tokens);
  std::vector<Tensor> views;
  std::size_t offset = layout.inbox;
  std::int64_t token_bytes = 0;
  for (const Tensor& field : fields) {
    expect_shape("a field", field, {kAnySize, kAnySize});
    token_bytes += field.shape[1] * static_cast<std::int64_t>(size_of(field.dtype));
    require(token_bytes <= options.token_bytes, "the fields hold {} bytes a token or more, but token_bytes is {}",
            token_bytes, options.token_bytes);
    views.push_back(Tensor::of(memory.at(offset), field.dtype, gpu, {capacity * ranks->group.ranks(), field.shape[1]}));
    offset += round_up(views.back().bytes(), Workspace::kAlignment);
  }
  return views;
}

void AllToAll::dispatch(const Plan& plan, std::span<const Tensor> fields, std::span<const Tensor> received,
                        std::optional<int> ids_field, const Launch& launch) const {
  const auto& [ranks, options, gpu, layout, memory] = *state_;
  require(received.size() == fields.size(), "there are {} fields, but room for {}", fields.size(), received.size());
  const std::int64_t capacity = received.empty() ? 0 : received[0].shape[0] / ranks->group.ranks();
  const std::vector<Tensor> arrivals = inbox(fields, capacity);
  parallel::Dispatching call{.link = {},
                             .plan = state_->view_of(plan, launch),
                             .fields = {},
                             .field_count = static_cast<int>(fields.size()),
                             .ids_field = ids_field.value_or(-1),
                             .capacity = static_cast<int>(capacity),
                             .stays_in_inbox = true};
  require(call.plan.tokens <= capacity, "there are {} tokens, but the capacity is {} a rank", call.plan.tokens,
          capacity);
  require(!ids_field || (*ids_field >= 0 && *ids_field < call.field_count), "ids_field is {}, but there are {} fields",
          call.ids_field, call.field_count);

  const Tensor whole_inbox = Tensor::of(memory.at(layout.inbox), DType::u8, gpu,
                                        {1, static_cast<std::int64_t>(layout.returned - layout.inbox)});
  std::array<std::int64_t, 2 + limits::kMaxFields> kind{static_cast<int>(Step::dispatch), capacity};
  for (std::size_t i = 0; i < fields.size(); ++i) {
    const Tensor& field = fields[i];
    expect_shape("a field", field, {call.plan.tokens, kAnySize});
    expect_device("a field", field, gpu);
    require(field.count() == 0 || field.shape[1] == 1 || field.strides[1] == 1,
            "field {} has a stride of {} along its rows, but must have 1", i, field.strides[1]);
    expect_array("the room for a field", received[i], field.dtype, {arrivals[i].shape[0], field.shape[1]}, gpu);
    expect_disjoint("a field", field, "the inbox", whole_inbox);
    if (received[i].data != arrivals[i].data) {
      expect_disjoint("the room for a field", received[i], "the inbox without being its part of it", whole_inbox);
      call.stays_in_inbox = false;
    }
    call.fields[i] = {parallel::Field::of(field),
                      static_cast<std::size_t>(static_cast<std::byte*>(arrivals[i].data) - memory.at(0)),
                      static_cast<std::byte*>(received[i].data)};
    kind[2 + i] = call.fields[i].source.bytes;
  }
  call.link = memory.link_for(kind);
  const DeviceGuard guard(gpu);
  if constexpr (kHasCuda) parallel::run_dispatch(call, gpu, launch);
}

void AllToAll::combine(const Plan& plan, const Tensor& rows, const Tensor& out, const Launch& launch) const {
  const auto& [ranks, options, gpu, layout, memory] = *state_;
  const parallel::PlanView view = state_->view_of(plan, launch);
  check_rows("rows", rows, kAnySize, kAnySize, gpu);
  const std::int64_t hidden = rows.shape[1];
  expect_width("hidden", hidden);
  require(hidden <= options.hidden, "rows has {} channels, but hidden is {}", hidden, options.hidden);
  check_rows("out", out, view.tokens, hidden, gpu);
  expect_dtype("out", out, {rows.dtype});

  const int max_tokens = ranks->group.options().max_tokens;
  const int room = max_tokens * layout.fan_out;
  const auto row_count = static_cast<int>(std::min<std::int64_t>(rows.shape[0], max_tokens * ranks->group.ranks()));
  const peer::Link link = memory.link_for(
      std::array<std::int64_t, 3>{static_cast<int>(Step::combine), static_cast<int>(rows.dtype), hidden});
  const DeviceGuard guard(gpu);
  if constexpr (kHasCuda) {
    parallel::run_return({link, view, parallel::Field::of(rows), row_count, layout.returned, room}, gpu, launch);
    parallel::sum_returned(link, view, Tensor::of(memory.at(layout.returned), rows.dtype, gpu, {room, hidden}), out,
                           launch);
  }
}

}  // namespace moesaic
