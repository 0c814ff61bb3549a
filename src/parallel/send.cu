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
/// Tokens whose choices a block holds at a time.
constexpr int kBatch = 128;

/// A block takes every `blocks`th token. Its first warps choose for them, and its last carry their rows. With few
/// tokens those are not the same, so a row waits in registers for its choices, and a warp between them rehearses.
struct Roles {
  int blocks;
  int choosers;
  int first_carrier;
  int warps;

  static Roles of(int tokens, int parts, int sms) {
    constexpr int kFewTokens = 2;
    constexpr int kFewWarps = 8;  // leave the registers that the sort needs to run beside them
    const int blocks = std::clamp(tokens, 1, sms);
    const int own = std::max(ceil_div(tokens, blocks), 1);
    if (own > kFewTokens) return {blocks, kMaxWarps, 0, kMaxWarps};
    return {blocks, own, own + 1, std::min(own + 1 + own * parts, kFewWarps)};
  }
};

struct Sending {
  peer::Link link;
  Roles roles;
  hopper::Divisor parts;  ///< of a row, each of which a warp stages at once
  SlotTable slots;
  hopper::Divisor slots_in_run;
  hopper::Divisor tp;
  std::size_t choices[2];
  hopper::Rows rows;  ///< with the next, in this rank's memory
  hopper::Rows results;
  int code_bytes;
  hopper::Target* targets;
  int returns;
  bool marks;
  bool waits_for_rows;

  hopper::Staging staging;
  routing::Selection selection;
  routing::LaneMap map;
  const std::int32_t* ids;  ///< with the next, null if this kernel selects
  const float* gates;
  void* stand_in;   ///< for the logits in a rehearsal, or null for none
  int shared_slot;  ///< -1 unless a shared expert runs among the others
  const float* shared_gates;

  [[nodiscard]] __device__ int row_of(int token) const { return token * link.ranks + link.rank; }
};

/// Lane j's view of a token's choice j.
struct Choice {
  std::uint64_t ranks = 0;  ///< that hold a part of its expert
  int first_rank = 0;       ///< of their run
  int slot = -1;            ///< within the run
  int expert = routing::kNoExpert;
  float gate = 0.0F;
};

/// Some of a block's tokens.
struct Batch {
  int first;
  int count;

  [[nodiscard]] __device__ int token(int index) const {
    return (first + index) * static_cast<int>(gridDim.x) + static_cast<int>(blockIdx.x);
  }
};

struct Board {
  std::byte* memories[limits::kMaxRanks];
  std::uint64_t ranks[kBatch];  ///< that each token goes to
  ptx::Barrier turn;            ///< the kernel before has ended
};

__device__ __forceinline__ Choice choose(const Sending& s, int token, bool rehearses) {
  const routing::Selection selection = routing::rehearsal_if(rehearses, s.selection, s.stand_in);
  const int lane = ptx::lane();
  const int top_k = selection.top_k;
  routing::Choice routed;
  if (s.ids == nullptr) {
    routed = routing::route_with_few_registers(selection, s.map, rehearses ? 0 : token, lane);
  } else if (lane < top_k) {
    routed = {s.ids[token * top_k + lane], s.gates[token * top_k + lane]};
  }
  if (routed.id >= 0) {
    const int slot = rehearses ? 0 : s.slots.slot_of(routed.id, token);
    const int run = slot / s.slots_in_run;
    return {((std::uint64_t{1} << s.tp.value) - 1) << run * s.tp.value, run * s.tp.value,
            slot - run * s.slots_in_run.value, routed.id, routed.gate};
  }
  if (lane != top_k || s.shared_slot < 0 || rehearses || selection.is_padding(token)) return {};
  return {std::uint64_t{1} << s.link.rank, s.link.rank / s.tp * s.tp.value, s.shared_slot, routing::kNoExpert,
          s.shared_gates != nullptr ? s.shared_gates[token] : 1.0F};
}

__device__ __forceinline__ std::uint64_t of_any_lane(std::uint64_t bits) {
  const std::uint64_t high = __reduce_or_sync(ptx::kWholeWarp, static_cast<unsigned>(bits >> 32));
  return high << 32 | __reduce_or_sync(ptx::kWholeWarp, static_cast<unsigned>(bits));
}

__device__ __forceinline__ void post(const Sending& s, const Board& board, int token, const Choice& choice,
                                     std::uint64_t call) {
  const int lane = ptx::lane();
  const int per_token = s.returns / s.tp;
  const std::size_t place =
      (call % 2 == 0 ? s.choices[0] : s.choices[1]) + (s.row_of(token) * per_token + lane) * sizeof(peer::Letter);
#pragma unroll 1
  for (int rank = 0; rank < s.link.ranks && lane < per_token; ++rank) {
    const int slot = (choice.ranks >> rank & 1) != 0 ? choice.slot : -1;
    peer::post(reinterpret_cast<peer::Letter*>(board.memories[rank] + place),
               {call, slot, __float_as_uint(choice.gate)});
  }
  if (choice.expert >= 0) s.slots.count(choice.expert);

  const int source = lane / s.tp;
  const int rank = __shfl_sync(ptx::kWholeWarp, choice.first_rank, source) + lane - source * s.tp.value;
  const bool comes = (__shfl_sync(ptx::kWholeWarp, choice.ranks, source) >> rank & 1) != 0;
  const float gate = __shfl_sync(ptx::kWholeWarp, choice.gate, source);
  const int index = token * s.returns + lane;
  if (lane < s.returns) s.targets[index] = {comes ? index : -1, gate};
}

/// A warp's part of a token's row, ready to be written.
class RowPart {
 public:
  __device__ RowPart(const Sending& s, int token, int part) : s_(s), own_(s.staging, token, 32 * part + ptx::lane()) {
    if (s.staging.operand == DType::e4m3) return;
    const uint4 low = in_lane_order(0);
    own_.pieces[1] = in_lane_order(1);
    own_.pieces[0] = low;
  }

  /// To each rank once, however many of the token's choices it holds.
  __device__ void send(const Board& board, std::uint64_t ranks) const {
    const std::ptrdiff_t offset = s_.rows.row(s_.row_of(own_.token)) - reinterpret_cast<std::byte*>(s_.link.own);
#pragma unroll 1
    for (; ranks != 0; ranks &= ranks - 1) write(board.memories[__ffsll(ranks) - 1] + offset);
  }

 private:
  /// Each lane has two neighbouring pieces. Stores to another GPU are not merged, so each must fill its sectors.
  [[nodiscard]] __device__ uint4 in_lane_order(int half) const {
    const auto word = [&](unsigned uint4::* member) {
      const unsigned even = __shfl_sync(ptx::kWholeWarp, own_.pieces[0].*member, 16 * half + ptx::lane() / 2);
      const unsigned odd = __shfl_sync(ptx::kWholeWarp, own_.pieces[1].*member, 16 * half + ptx::lane() / 2);
      return ptx::lane() % 2 == 0 ? even : odd;
    };
    return {word(&uint4::x), word(&uint4::y), word(&uint4::z), word(&uint4::w)};
  }

  __device__ void write(std::byte* row) const {
    auto* const pieces = reinterpret_cast<uint4*>(row);
    if (s_.staging.operand != DType::e4m3) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int index = 2 * own_.index - ptx::lane() + 32 * half;
        if (16 * index < s_.code_bytes) pieces[index] = own_.pieces[half];
      }
    } else if (own_.present) {
      pieces[own_.index] = own_.fp8.codes;
      auto* const scales = reinterpret_cast<float*>(row + s_.code_bytes);
      if (own_.index % hopper::kGroupLanes == 0) scales[own_.index / hopper::kGroupLanes] = own_.fp8.scale;
    }
  }

  const Sending& s_;
  hopper::StagedChannels own_;
};

__device__ __forceinline__ void mark_results(const Sending& s, int token, int part) {
  static_assert(hopper::kUnwritten == ~0U);
  peer::spoil<uint4>(s.results.row(token * s.returns), s.returns * s.results.stride, 32 * part + ptx::lane(),
                     32 * s.parts.value);
}

/// Meets the choosers once, at a barrier: after staging its first part, if it has one.
__device__ __forceinline__ void carry(const Sending& s, const Board& board, Batch batch) {
  const int carriers = s.roles.warps - s.roles.first_carrier;
  const int items = batch.count * s.parts.value;
  const int first = ptx::warp() - s.roles.first_carrier;
  if (first < 0 || first >= items) return ptx::sync_block();
#pragma unroll 1
  for (int item = first; item < items; item += carriers) {
    const int index = item / s.parts;
    const int part = item - index * s.parts.value;
    if (s.marks) mark_results(s, batch.token(index), part);
    const RowPart row(s, batch.token(index), part);
    if (item == first) ptx::sync_block();
    row.send(board, board.ranks[index]);
  }
}

/// A warp that `rehearses` does so again and again, since its turn may be a whole layer away.
__device__ __forceinline__ void choose_and_post(const Sending& s, Board& board, Batch batch, std::uint64_t call,
                                                bool rehearses) {
  constexpr std::uint32_t kPauseNs = 1000;
  if (ptx::warp() >= min(s.roles.choosers, batch.count) && !rehearses) return;
  int index = ptx::warp();
#pragma unroll 1
  do {
    const Choice choice = choose(s, batch.token(index), rehearses);
    if (rehearses) continue;
    post(s, board, batch.token(index), choice, call);
    if (const std::uint64_t ranks = of_any_lane(choice.ranks); ptx::lane() == 0) board.ranks[index] = ranks;
    index += s.roles.choosers;
  } while (rehearses ? !board.turn.completes_within(0, kPauseNs) : index < batch.count);
}

/// All choices of a batch go before any of its rows, so that the receivers sort and stream weights while those travel.
__global__ __launch_bounds__(32 * kMaxWarps) void send_kernel(const __grid_constant__ Sending s) {
  __shared__ Board board;
  const peer::Link& link = s.link;
  const int warp = ptx::warp();
  const bool last_warp = warp == s.roles.warps - 1;
  for (int rank = threadIdx.x; rank < link.ranks; rank += blockDim.x) board.memories[rank] = link.own->memories[rank];
  if (blockIdx.x == 0 && last_warp) {
    routing::prefetch_bias(s.selection, ptx::lane());
    routing::prefetch_words(s.slots.copies, s.selection.experts * (1 + s.slots.runs), ptx::lane());
  }
  if (threadIdx.x == 0) board.turn.init(1);
  const std::uint64_t call = peer::join_call(link) + 1;
  if (last_warp) {
    peer::open_call(link, call);
    ptx::allow_next_kernel();
  }

  const bool rehearses = warp == s.roles.choosers && s.stand_in != nullptr;
  if (!rehearses) ptx::wait_for_previous_kernel();
  if (threadIdx.x == 0) board.turn.arrive();
  if (blockIdx.x == gridDim.x - 1 && last_warp) peer::greet(link, call, s.staging.tokens);

  const int tokens = ceil_div(s.staging.tokens - static_cast<int>(blockIdx.x), s.roles.blocks);
#pragma unroll 1
  for (int first = 0; first < tokens; first += kBatch) {
    const Batch batch{first, min(kBatch, tokens - first)};
    choose_and_post(s, board, batch, call, rehearses);
    carry(s, board, batch);
    __syncthreads();
  }

  if (warp == 0) peer::add_to_rows_sent(link);
  if (s.waits_for_rows && peer::finishes_last(link)) peer::wait_for_rows_sent(link, call);
}

}  // namespace

void load_send_kernel() { load_beside_others(send_kernel); }

void send_tokens(const SendCall& send, const ExpertsCall& own) {
  const hopper::SlotLayout layout = hopper::SlotLayout::of(own.spec);
  const hopper::Staging staging = hopper::Staging::of(own, layout);
  auto* const memory = reinterpret_cast<std::byte*>(send.link.own);
  const int parts = ceil_div(staging.per_token(), 32);
  Sending s{.link = send.link,
            .roles = Roles::of(own.tokens, parts, peer::sms_for(own.storage.device, own.launch)),
            .parts = hopper::Divisor::of(parts),
            .slots = send.slots,
            .slots_in_run = hopper::Divisor::of(send.slots.slots_in_run),
            .tp = hopper::Divisor::of(send.tp),
            .choices = {send.choices[0], send.choices[1]},
            .rows = {memory + send.rows, send.row_pitch},
            .results = {memory + send.results, 2 * own.spec.hidden},
            .code_bytes = hopper::x_row_bytes(layout),
            .targets = static_cast<hopper::Target*>(send.targets),
            .returns = send.returns,
            .marks = send.marks,
            .waits_for_rows = send.waits_for_rows,
            .staging = staging,
            .selection = own.selection.value_or(routing::Selection{}),
            .shared_slot = own.shared ? own.spec.experts : -1};
  if (own.shared && own.shared->gates) s.shared_gates = static_cast<const float*>(own.shared->gates->data);
  if (own.selection) {
    const std::optional<routing::LaneMap> map = routing::LaneMap::of(s.selection);
    if (map && map->is_small() && own.tokens <= s.roles.blocks * s.roles.choosers) {
      s.map = *map;
      if (map->vectors) s.stand_in = own.storage.data;
    } else {
      routing::choose(s.selection, {*own.ids, *own.gates}, own.launch);
      s.ids = static_cast<const std::int32_t*>(own.ids->data);
      s.gates = static_cast<const float*>(own.gates->data);
    }
  }
  launch_kernel(send_kernel, {dim3(s.roles.blocks), dim3(32 * s.roles.warps)}, own.launch, s);
}

}  // namespace moesaic::parallel
