// Dispatch, and the way back. A plan is the caller's memory, so no row that it names is trusted to be in range.

#include "parallel/all_to_all_kernels.hpp"
#include "peer/link.cuh"
#include "peer/spread.cuh"
#include "ptx/copy.cuh"

namespace moesaic::parallel {
namespace {

constexpr int kMaxWarps = 24;
constexpr int kWordsInFlight = 8;
/// What a warp copies at a time, where it can use the widest words.
constexpr int kStepBytes = 32 * kWordsInFlight * sizeof(uint4);

struct RowPart {
  int index;
  int of;
};

template <class Word>
__device__ __forceinline__ void copy_words(const std::byte* source, int bytes, RowPart part, std::byte* own_target) {
  const unsigned lanes = __ballot_sync(ptx::kWholeWarp, own_target != nullptr);
  const int count = lanes != 0 ? bytes / sizeof(Word) : 0;
#pragma unroll 1
  for (int base = 32 * kWordsInFlight * part.index; base < count; base += 32 * kWordsInFlight * part.of) {
    const int first = base + ptx::lane();
    Word words[kWordsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kWordsInFlight; ++i) {
      if (first + 32 * i < count) words[i] = reinterpret_cast<const Word*>(source)[first + 32 * i];
    }
    for (unsigned left = lanes; left != 0; left &= left - 1) {
      auto* const target = reinterpret_cast<Word*>(__shfl_sync(
          ptx::kWholeWarp, reinterpret_cast<std::uintptr_t>(own_target), __ffs(static_cast<int>(left)) - 1));
#pragma unroll
      for (int i = 0; i < kWordsInFlight; ++i) {
        if (first + 32 * i < count) target[first + 32 * i] = words[i];
      }
    }
  }
}

/// Reads a part of a row once, and writes it to each lane's target that is not null.
__device__ __forceinline__ void copy_row(const Field& field, int row, RowPart part, std::byte* own_target) {
  const std::byte* const source = field.data + row * field.stride;
  const auto low_bits = __reduce_or_sync(
      ptx::kWholeWarp, static_cast<unsigned>(reinterpret_cast<std::uintptr_t>(source) |
                                             reinterpret_cast<std::uintptr_t>(own_target) | field.bytes));
  if (low_bits % sizeof(uint4) == 0) return copy_words<uint4>(source, field.bytes, part, own_target);
  if (low_bits % sizeof(unsigned) == 0) return copy_words<unsigned>(source, field.bytes, part, own_target);
  copy_words<std::byte>(source, field.bytes, part, own_target);
}

/// What a block needs to know of the ranks.
struct Routes {
  std::byte* memories[limits::kMaxRanks];
  int ends[limits::kMaxRanks];    ///< of each rank's rows here
  int shifts[limits::kMaxRanks];  ///< from a row here to the row there
  bool open;

  /// Once a rank has greeted, it no longer uses what the last call sent it.
  __device__ void begin(const peer::Link& link, std::uint64_t call, const PlanView& plan, PlanView::Row here,
                        PlanView::Row there) {
    if (ptx::warp() == 0) {
      peer::greet(link, call, plan.tokens);  // every block does, since any of them may be the only resident one
      peer::for_each_rank(link, [&](int rank, peer::Control& control) {
        const std::int32_t* const own_ends = plan.offsets + here * link.ranks;
        memories[rank] = reinterpret_cast<std::byte*>(&control);
        ends[rank] = own_ends[rank];
        shifts[rank] = plan.offsets[there * link.ranks + rank] - (rank > 0 ? own_ends[rank - 1] : 0);
      });
      peer::wait_for_greetings(link, call, limits::kMaxExchangedTokens);
      ptx::acquire_in_system();
      if (const bool failed = peer::fault_of(link) != 0; ptx::lane() == 0) open = !failed;
    }
    __syncthreads();
  }
};

/// A warp takes its fields one after another, and would otherwise wait for memory once for each.
__device__ __forceinline__ void prefetch_token(const Dispatching& d, int token) {
  constexpr int kSectorBytes = 32;
  if (ptx::lane() == 0) ptx::prefetch_to_l2(d.plan.index + token * d.plan.fan_out);
  if (ptx::lane() == 0) ptx::prefetch_to_l2(d.plan.ranks + token * d.plan.fan_out);
#pragma unroll 1
  for (int i = 0; i < d.field_count; ++i) {
    const Field& field = d.fields[i].source;
    const int offset = kSectorBytes * ptx::lane();
    if (offset < field.bytes) ptx::prefetch_to_l2(field.data + token * field.stride + offset);
  }
}

__device__ __forceinline__ int received_rows(const Dispatching& d) {
  return max(0, min(d.plan.offsets[(PlanView::kReceivedEnds + 1) * d.link.ranks - 1], d.capacity * d.link.ranks));
}

/// Marks a field's rows from `first` on as absent.
__device__ __forceinline__ void spoil_rows(const Dispatching& d, int index, int first, int thread, int threads) {
  const std::int64_t bytes = d.fields[index].source.bytes;
  peer::spoil<std::byte>(d.fields[index].received + first * bytes, (d.capacity * d.link.ranks - first) * bytes, thread,
                         threads);
}

__device__ __forceinline__ void spoil_rows(const Dispatching& d, int index, int first) {
  spoil_rows(d, index, first, static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x),
             static_cast<int>(gridDim.x * blockDim.x));
}

__device__ __forceinline__ void send_fields(const Dispatching& d, const peer::Spread& spread, const Routes& routes) {
  spread.for_each([&](int token, int part) {
    if (part == spread.parts - 1) prefetch_token(d, token);
    const int entry = token * d.plan.fan_out + min(ptx::lane(), d.plan.fan_out - 1);
    const int index = d.plan.index[entry];
    const int rank = d.plan.ranks[entry];
    const bool goes = ptx::lane() < d.plan.fan_out && rank >= 0 && rank < d.link.ranks;
    const std::int64_t row = goes ? std::int64_t{index} + routes.shifts[rank] : -1;
#pragma unroll 1
    for (int i = 0; i < d.field_count; ++i) {
      const Dispatching::Carried& field = d.fields[i];
      const bool fits = row >= 0 && row < d.capacity * d.link.ranks;
      // Narrow fields go to the last part, which has the least to do otherwise.
      copy_row(field.source, token, {(part + 1) % spread.parts, spread.parts},
               fits ? routes.memories[rank] + field.inbox + row * field.source.bytes : nullptr);
    }
  });
}

/// Rows that stay in the inbox need no second kernel: the block that finishes last waits for the other ranks.
__global__ __launch_bounds__(32 * kMaxWarps) void dispatch_kernel(const __grid_constant__ Dispatching d,
                                                                  peer::Spread spread, bool shares_gpu) {
  __shared__ Routes routes;
  const std::uint64_t call = peer::open_call(d.link);
  ptx::wait_for_previous_kernel();
  routes.begin(d.link, call, d.plan, PlanView::kSentEnds, PlanView::kOwnStarts);
  if (!d.stays_in_inbox || !shares_gpu) ptx::allow_next_kernel();
  const int received = received_rows(d);
  if (routes.open) send_fields(d, spread, routes);
  if (!d.stays_in_inbox) return;

  if (d.ids_field >= 0) spoil_rows(d, d.ids_field, received);
  if (!peer::finishes_last(d.link)) return;
  peer::raise_all_sent(d.link, peer::level(call));
  peer::wait_for_all_sent(d.link, peer::level(call));
  if (!peer::has_failed(d.link)) return;
  for (int i = 0; i < d.field_count; ++i) spoil_rows(d, i, 0, ptx::lane(), 32);
}

/// Ends any other dispatch: waits for the rows, copies them where they are wanted, and marks those that never came.
__global__ __launch_bounds__(32 * kMaxWarps) void receive_kernel(const __grid_constant__ Dispatching d,
                                                                 peer::Spread spread) {
  const bool failed = !peer::close_call(d.link);
  const int real = failed ? 0 : received_rows(d);
  for (int i = 0; i < d.field_count; ++i) {
    const Dispatching::Carried& field = d.fields[i];
    const std::int64_t bytes = field.source.bytes;
    const Field inbox{reinterpret_cast<std::byte*>(d.link.own) + field.inbox, bytes, field.source.bytes};
    if (field.received != inbox.data) {
      spread.first_rows(real).for_each([&](int row, int part) {
        copy_row(inbox, row, {part, spread.parts}, ptx::lane() == 0 ? field.received + row * bytes : nullptr);
      });
    }
    if (i == d.ids_field || failed) spoil_rows(d, i, real);
  }
}

__global__ __launch_bounds__(32 * kMaxWarps) void return_kernel(const __grid_constant__ Returning r,
                                                                peer::Spread spread) {
  __shared__ Routes routes;
  const std::uint64_t call = peer::open_call(r.link);
  ptx::wait_for_previous_kernel();
  routes.begin(r.link, call, r.plan, PlanView::kReceivedEnds, PlanView::kTheirStarts);
  ptx::allow_next_kernel();
  if (!routes.open) return;
  const int count = routes.ends[r.link.ranks - 1];
  if (count > r.row_count) return peer::give_up(r.link, peer::Fault::of(peer::Fault::Kind::disagrees, r.link.rank));
  spread.first_rows(count).for_each([&](int row, int part) {
    int rank = 0;
    while (rank + 1 < r.link.ranks && row >= routes.ends[rank]) ++rank;
    const std::int64_t home = std::int64_t{row} + routes.shifts[rank];
    const bool fits = ptx::lane() == 0 && home >= 0 && home < r.returned_rows;
    copy_row(r.rows, row, {part, spread.parts},
             fits ? routes.memories[rank] + r.returned + home * r.rows.bytes : nullptr);
  });
}

peer::Spread spread_of(int rows, int row_bytes, Device gpu, const Launch& launch) {
  return peer::Spread::of(rows, std::max(1, ceil_div(row_bytes, kStepBytes)), kMaxWarps, gpu, launch, 4);
}

}  // namespace

void load_moving_kernels() {
  load_beside_others(dispatch_kernel);
  load_beside_others(receive_kernel);
  load_beside_others(return_kernel);
}

void run_dispatch(const Dispatching& call, Device gpu, const Launch& launch) {
  int widest = 0;
  for (const Dispatching::Carried& field : call.fields) widest = std::max(widest, field.source.bytes);
  const peer::Spread sent = spread_of(call.plan.tokens, widest, gpu, launch);
  launch_kernel(dispatch_kernel, sent.grid(), launch, call, sent, launch.max_sms.has_value());
  if (call.stays_in_inbox) return;
  const peer::Spread received = spread_of(call.capacity * call.link.ranks, widest, gpu, launch);
  launch_kernel(receive_kernel, received.grid(), launch, call, received);
}

void run_return(const Returning& call, Device gpu, const Launch& launch) {
  const peer::Spread spread = spread_of(call.row_count, call.rows.bytes, gpu, launch);
  launch_kernel(return_kernel, spread.grid(), launch, call, spread);
}

}  // namespace moesaic::parallel
