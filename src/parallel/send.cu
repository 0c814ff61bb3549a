#include "hopper/combine.cuh"
#include "hopper/staging.cuh"
#include "parallel/send.hpp"
#include "peer/link.cuh"
#include "peer/spread.cuh"
#include "routing/backends.hpp"
#include "routing/prefetch.cuh"
#include "routing/warp_route.cuh"

namespace moesaic::parallel {
namespace {

constexpr int kMaxWarps = 16;
/// Up to so many, a block leaves the registers that the sort needs to run beside it.
constexpr int kFewTokens = 256;

/// What the kernels before this one may write.
struct Inputs {
  hopper::Staging staging;
  routing::Selection selection;
  const std::int32_t* ids;  ///< with the next, null if this kernel selects
  const float* gates;
  const float* shared_gates;
};

/// The same types and sizes, with all rows read from `constant` memory.
Inputs rehearsal_of(Inputs real, const void* constant) {
  const auto redirect = [&](Tensor& tensor) {
    if (tensor.data != nullptr) tensor.data = const_cast<void*>(constant);
    tensor.strides = {0, 1};
  };
  redirect(real.selection.logits);
  redirect(real.selection.bias);
  real.selection.table = {};
  real.selection.token_count = nullptr;
  real.staging.source = {static_cast<std::byte*>(const_cast<void*>(constant)), 0};
  real.shared_gates = nullptr;
  return real;
}

/// By the time this kernel runs again, L2 has lost its code, and fetching that takes longer than running it. So a warp
/// first goes through the motions, while the kernel before is still at work. Then all choices go before any row, so
/// that the receivers sort and stream weights while the rows travel.
enum Phase : std::uint8_t { kRehearsal, kChoices, kRows, kPhases };

struct Sending {
  peer::Link link;
  peer::Spread spread;
  SlotTable slots;
  int tp;
  std::size_t choices[2];
  hopper::Rows rows;  ///< with the next, in this rank's memory
  hopper::Rows results;
  int code_bytes;
  hopper::Target* targets;
  int returns;
  bool marks;
  bool waits_for_rows;

  Phase first_phase;
  Inputs inputs[2];  ///< for the rehearsal, and real
  routing::LaneMap map;
  int shared_slot;  ///< -1 unless a shared expert runs among the others
};

/// Lane j's view of a token's choice j.
struct Choice {
  std::uint64_t ranks = 0;  ///< that hold a part of its expert
  int first_rank = 0;       ///< of their run
  int slot = -1;            ///< within the run
  int expert = routing::kNoExpert;
  float gate = 0.0F;
};

class Sender {
 public:
  __device__ Sender(const Sending& s, const Inputs& in, std::byte* const* memories)
      : s_(s), in_(in), memories_(memories) {}

  [[nodiscard]] __device__ Choice choose(int token) const {
    const int top_k = in_.selection.top_k;
    routing::Choice routed;
    if (in_.ids == nullptr) {
      routed = routing::route_with_few_registers(in_.selection, s_.map, token, lane_);
    } else if (lane_ < top_k) {
      routed = {in_.ids[token * top_k + lane_], in_.gates[token * top_k + lane_]};
    }
    if (routed.id >= 0) {
      const int slot = s_.slots.slot_of(routed.id, token);
      const int run = slot / s_.slots.slots_in_run;
      return {((std::uint64_t{1} << s_.tp) - 1) << run * s_.tp, run * s_.tp, slot - run * s_.slots.slots_in_run,
              routed.id, routed.gate};
    }
    if (lane_ != top_k || s_.shared_slot < 0 || in_.selection.is_padding(token)) return {};
    return {std::uint64_t{1} << s_.link.rank, s_.link.rank / s_.tp * s_.tp, s_.shared_slot, routing::kNoExpert,
            in_.shared_gates != nullptr ? in_.shared_gates[token] : 1.0F};
  }

  __device__ void post(int token, const Choice& choice, std::uint64_t call) const {
    const int per_token = s_.returns / s_.tp;
    const std::size_t place = s_.choices[call % 2] + (row_of(token) * per_token + lane_) * sizeof(peer::Letter);
    for (int rank = 0; rank < s_.link.ranks && lane_ < per_token; ++rank) {
      const int slot = (choice.ranks >> rank & 1) != 0 ? choice.slot : -1;
      peer::post(reinterpret_cast<peer::Letter*>(memories_[rank] + place), {call, slot, __float_as_uint(choice.gate)});
    }
    if (choice.expert >= 0) s_.slots.count(choice.expert);

    const int source = lane_ / s_.tp;
    const int rank = __shfl_sync(ptx::kWholeWarp, choice.first_rank, source) + lane_ % s_.tp;
    const bool comes = (__shfl_sync(ptx::kWholeWarp, choice.ranks, source) >> rank & 1) != 0;
    const float gate = __shfl_sync(ptx::kWholeWarp, choice.gate, source);
    if (lane_ >= s_.returns) return;
    const int index = token * s_.returns + lane_;
    s_.targets[index] = {comes ? index : -1, gate};
  }

  /// To each rank once, however many of the token's choices it holds.
  __device__ void send_row(int token, int part, const Choice& choice) const {
    const auto any_lane = [](std::uint64_t bits) -> std::uint64_t {
      return __reduce_or_sync(ptx::kWholeWarp, static_cast<unsigned>(bits));
    };
    const std::uint64_t ranks = any_lane(choice.ranks >> 32) << 32 | any_lane(choice.ranks);
    const std::ptrdiff_t offset = s_.rows.row(row_of(token)) - reinterpret_cast<std::byte*>(s_.link.own);
    const auto to_each_rank = [&](auto store) {
      for (std::uint64_t left = ranks; left != 0; left &= left - 1) store(memories_[__ffsll(left) - 1] + offset);
    };
#pragma unroll 1
    for (int base = 32 * part; base < in_.staging.per_token(); base += 32 * s_.spread.parts) {
      const hopper::StagedChannels own(in_.staging, token, base + lane_);
      if (in_.staging.operand == DType::e4m3) {
        if (!own.present) continue;
        to_each_rank([&](std::byte* row) {
          reinterpret_cast<uint4*>(row)[own.index] = own.fp8.codes;
          if (lane_ % hopper::kGroupLanes != 0) return;
          reinterpret_cast<float*>(row + s_.code_bytes)[own.index / hopper::kGroupLanes] = own.fp8.scale;
        });
        continue;
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 piece = in_lane_order(own.pieces, half);
        const int index = 2 * base + 32 * half + lane_;
        if (16 * index < s_.code_bytes)
          to_each_rank([&](std::byte* row) { reinterpret_cast<uint4*>(row)[index] = piece; });
      }
    }
  }

  /// The first of it that `send_row` will read.
  __device__ void prefetch_row(int token, int part) const {
    const int channel = 16 * (32 * part + lane_);
    if (channel < in_.staging.hidden) ptx::prefetch_to_l1(in_.staging.source.row(token) + 2 * channel);
  }

  __device__ void mark_results(int token, int part) const {
    using hopper::kUnwritten;
    auto* const pieces = reinterpret_cast<uint4*>(s_.results.row(token * s_.returns));
    for (int i = 32 * part + lane_; i < s_.returns * in_.staging.hidden / 8; i += 32 * s_.spread.parts) {
      pieces[i] = {kUnwritten, kUnwritten, kUnwritten, kUnwritten};
    }
  }

 private:
  [[nodiscard]] __device__ int row_of(int token) const { return token * s_.link.ranks + s_.link.rank; }

  /// Each lane has two neighbouring pieces. Stores to another GPU are not merged, so each must fill its sectors.
  [[nodiscard]] __device__ uint4 in_lane_order(const uint4 (&pieces)[2], int half) const {
    const auto word = [&](unsigned uint4::* member) {
      const unsigned even = __shfl_sync(ptx::kWholeWarp, pieces[0].*member, 16 * half + lane_ / 2);
      const unsigned odd = __shfl_sync(ptx::kWholeWarp, pieces[1].*member, 16 * half + lane_ / 2);
      return lane_ % 2 == 0 ? even : odd;
    };
    return {word(&uint4::x), word(&uint4::y), word(&uint4::z), word(&uint4::w)};
  }

  const Sending& s_;
  const Inputs& in_;
  std::byte* const* memories_;
  const int lane_ = ptx::lane();
};

__global__ __launch_bounds__(32 * kMaxWarps) void send_kernel(const __grid_constant__ Sending s) {
  __shared__ std::byte* memories[limits::kMaxRanks];
  const peer::Link& link = s.link;
  for (int rank = threadIdx.x; rank < link.ranks; rank += blockDim.x) memories[rank] = link.own->memories[rank];
  if (blockIdx.x == 0 && ptx::warp() == 0) {
    routing::prefetch_bias(s.inputs[1].selection, ptx::lane());
    routing::prefetch_words(s.slots.copies, s.inputs[1].selection.experts * (1 + s.slots.runs), ptx::lane());
  }
  const std::uint64_t call = peer::open_call(link);
  ptx::allow_next_kernel();

  Choice choice;
  int chosen_token = -1;
#pragma unroll 1
  for (int phase = s.first_phase; phase < kPhases; ++phase) {
    const Sender sender(s, s.inputs[phase == kRehearsal ? 0 : 1], memories);
    if (phase == kChoices) {
      ptx::wait_for_previous_kernel();
      if (blockIdx.x == gridDim.x - 1 && ptx::warp() == 0) peer::greet(link, call, s.spread.rows);
      if (s.first_phase == kRehearsal)
        s.spread.for_each([&](int token, int part) { sender.prefetch_row(token, part); });
      chosen_token = -1;
    }
    s.spread.for_each([&](int token, int part) {
      if (token != chosen_token) choice = sender.choose(chosen_token = token);
      if (phase == kRehearsal) choice.ranks = 0;
      if (phase == kChoices && part == 0) sender.post(token, choice, call);
      if (phase == kRows && s.marks) sender.mark_results(token, part);
      if (phase != kChoices) sender.send_row(token, part, choice);
    });
  }

  __syncthreads();
  if (ptx::warp() != 0) return;
  peer::add_to_rows_sent(link);
  if (!s.waits_for_rows) return;
  const std::uint32_t place = ptx::lane() == 0 ? ptx::count_block(&link.own->finished_blocks) : 0;
  if (ptx::uniform(static_cast<int>(place)) == gridDim.x - 1) peer::wait_for_rows_sent(link, call);
}

}  // namespace

void load_send_kernel() { load_beside_others(send_kernel); }

void send_tokens(const SendCall& send, const ExpertsCall& own) {
  const hopper::SlotLayout layout = hopper::SlotLayout::of(own.spec);
  const hopper::Staging staging = hopper::Staging::of(own, layout);
  auto* const memory = reinterpret_cast<std::byte*>(send.link.own);
  const int warps = own.tokens <= kFewTokens ? kMaxWarps / 2 : kMaxWarps;
  Sending s{
      .link = send.link,
      .spread = peer::Spread::of(own.tokens, ceil_div(staging.per_token(), 32), warps, own.storage.device, own.launch),
      .slots = send.slots,
      .tp = send.tp,
      .choices = {send.choices[0], send.choices[1]},
      .rows = {memory + send.rows, send.row_pitch},
      .results = {memory + send.results, 2 * own.spec.hidden},
      .code_bytes = hopper::x_row_bytes(layout),
      .targets = static_cast<hopper::Target*>(send.targets),
      .returns = send.returns,
      .marks = send.marks,
      .waits_for_rows = send.waits_for_rows,
      .first_phase = kChoices,
      .shared_slot = own.shared ? own.spec.experts : -1};
  Inputs& real = s.inputs[1] = {staging, own.selection.value_or(routing::Selection{})};
  if (own.shared && own.shared->gates) real.shared_gates = static_cast<const float*>(own.shared->gates->data);
  if (own.selection) {
    const std::optional<routing::LaneMap> map = routing::LaneMap::of(real.selection);
    if (map && map->is_small() && s.spread.takes_one_turn()) {
      s.map = *map;
      s.first_phase = kRehearsal;
      s.inputs[0] = rehearsal_of(real, own.storage.data);
    } else {
      routing::choose(real.selection, {*own.ids, *own.gates}, own.launch);
      real.ids = static_cast<const std::int32_t*>(own.ids->data);
      real.gates = static_cast<const float*>(own.gates->data);
    }
  }
  launch_kernel(send_kernel, s.spread.grid(), own.launch, s);
}

}  // namespace moesaic::parallel
