#include "base/launch_kernel.cuh"
#include "parallel/all_to_all_kernels.hpp"
#include "peer/link.cuh"
#include "routing/selection.hpp"

namespace moesaic::parallel {
namespace {

constexpr int kThreads = 768;
constexpr int kWarps = kThreads / 32;

struct Counts {
  int by_warp[kWarps][limits::kMaxRanks];            ///< by run
  int sent[limits::kMaxRanks];                       ///< by run
  int matrix[limits::kMaxRanks][limits::kMaxRanks];  ///< [sender][receiver]
  int starts[limits::kMaxRanks];                     ///< by receiver, among the rows that this rank sends
};

__device__ std::uint64_t runs_of(const Preparing& p, int token) {
  std::uint64_t runs = 0;
#pragma unroll 4
  for (int choice = 0; token < p.plan.tokens && choice < p.ids.shape[1]; ++choice) {
    const std::int64_t id = routing::load_integer(p.ids, token * p.ids.strides[0] + choice * p.ids.strides[1]);
    if (id >= 0 && id < p.slots) runs |= std::uint64_t{1} << (static_cast<int>(id) / p.slots_in_run);
  }
  return runs;
}

/// Numbers a thread's token among those for each of its ranks. Rows keep the order of their tokens, so a call repeats.
__device__ void place_token(const Preparing& p, int token, Counts& counts) {
  const int run_count = p.link.ranks / p.tp;
  const std::uint64_t runs = runs_of(p, token);
  const auto lanes_for = [&](int run) { return __ballot_sync(ptx::kWholeWarp, (runs >> run & 1) != 0); };
  int* const own = counts.by_warp[ptx::warp()];
#pragma unroll 1
  for (int run = 0; run < run_count; ++run) {
    const unsigned lanes = lanes_for(run);
    if (ptx::lane() == 0) own[run] = __popc(lanes);
  }
  __syncthreads();
  if (const int run = threadIdx.x; run < run_count) {
#pragma unroll 8
    for (auto& of_warp : counts.by_warp) {
      const int count = of_warp[run];
      of_warp[run] = counts.sent[run];
      counts.sent[run] += count;
    }
  }
  __syncthreads();
  int entry = token * p.plan.fan_out;
#pragma unroll 1
  for (int run = 0; run < run_count; ++run) {
    const int position = own[run] + __popc(lanes_for(run) & ((1U << ptx::lane()) - 1));
#pragma unroll 1
    for (int part = 0; part < p.tp && (runs >> run & 1) != 0; ++part, ++entry) {
      p.plan.index[entry] = position;
      p.plan.ranks[entry] = run * p.tp + part;
    }
  }
#pragma unroll 1
  for (; token < p.plan.tokens && entry < (token + 1) * p.plan.fan_out; ++entry) {
    p.plan.index[entry] = p.plan.ranks[entry] = -1;
  }
  __syncwarp();
}

/// Every rank gets every rank's counts. A rank that is given up on sends none.
__device__ void swap_counts(const Preparing& p, std::uint64_t call, Counts& counts) {
  const peer::Link& link = p.link;
  const int cells = link.ranks * link.ranks;
  const auto letters_in = [&](void* memory) {
    return reinterpret_cast<peer::Letter*>(static_cast<std::byte*>(memory) + p.counts) + call % 2 * cells;
  };
#pragma unroll 1
  for (int i = threadIdx.x; i < cells; i += kThreads) {
    const int receiver = i % link.ranks;
    peer::post(letters_in(link.own->memories[i / link.ranks]) + link.rank * link.ranks + receiver,
               {call, counts.sent[receiver / p.tp], 0});
  }
  if (ptx::warp() == 0) peer::wait_for_greetings(link, call, limits::kMaxExchangedTokens);
  for (int base = 32 * ptx::warp(); base < cells; base += kThreads) {
    const int i = min(base + ptx::lane(), cells - 1);
    peer::Letter letter;
    peer::wait(link, 1, [&] {
      letter = peer::read(letters_in(link.own) + i);
      return letter.call == call ? peer::kNobody : i / link.ranks;
    });
    if (base + ptx::lane() < cells)
      counts.matrix[i / link.ranks][i % link.ranks] = letter.call == call ? letter.number : 0;
  }
}

__device__ void write_offsets(const Preparing& p, int rank, Counts& counts) {
  const int own = p.link.rank;
  int sums[PlanView::kRows] = {};
  for (int other = 0; other < p.link.ranks; ++other) {
    if (other <= rank) sums[PlanView::kSentEnds] += counts.sent[other / p.tp];
    if (other <= rank) sums[PlanView::kReceivedEnds] += counts.matrix[other][own];
    if (other < own) sums[PlanView::kOwnStarts] += counts.matrix[other][rank];
    if (other < own) sums[PlanView::kTheirStarts] += counts.matrix[rank][other];
  }
  for (int row = 0; row < PlanView::kRows; ++row) p.plan.offsets[row * p.link.ranks + rank] = sums[row];
  counts.starts[rank] = sums[PlanView::kSentEnds] - counts.sent[rank / p.tp];
}

__global__ __launch_bounds__(kThreads) void prepare_kernel(const __grid_constant__ Preparing p) {
  __shared__ Counts counts;
  const std::uint64_t call = peer::open_call(p.link);
  ptx::wait_for_previous_kernel();
  if (ptx::warp() == 0) peer::greet(p.link, call, p.plan.tokens);
  if (threadIdx.x < limits::kMaxRanks) counts.sent[threadIdx.x] = 0;
  for (int base = 0; base < p.plan.tokens; base += kThreads) place_token(p, base + threadIdx.x, counts);
  __syncthreads();
  swap_counts(p, call, counts);
  __syncthreads();
  ptx::allow_next_kernel();
  if (threadIdx.x < p.link.ranks) write_offsets(p, threadIdx.x, counts);
  __syncthreads();
#pragma unroll 4
  for (int entry = threadIdx.x; entry < p.plan.tokens * p.plan.fan_out; entry += kThreads) {
    const int position = p.plan.index[entry];
    if (const int rank = p.plan.ranks[entry]; rank >= 0) p.plan.index[entry] = counts.starts[rank] + position;
  }
}

}  // namespace

void load_prepare_kernel() { load_beside_others(prepare_kernel); }

void run_prepare(const Preparing& call, const Launch& launch) {
  launch_kernel(prepare_kernel, {dim3(1), dim3(kThreads)}, launch, call);
}

}  // namespace moesaic::parallel
