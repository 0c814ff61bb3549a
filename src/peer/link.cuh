#pragma once

#include <cuda/std/bit>

#include "peer/link.hpp"
#include "ptx/barrier.cuh"
#include "ptx/grid.cuh"
#include "ptx/system.cuh"

/// The steps of the protocol. A whole warp takes each of them together, unless it says otherwise.
namespace moesaic::peer {

inline constexpr int kNobody = -1;
/// A rank that is late because it waits for another must get the time to say so.
inline constexpr int kTimeoutsForResults = 2;
inline constexpr auto kRelaxed = cuda::memory_order_relaxed;

/// For one lane.
__device__ __forceinline__ Letter read(const Letter* place) {
  return cuda::std::bit_cast<Letter>(ptx::load_whole(place));
}

/// For one lane.
__device__ __forceinline__ void post(Letter* place, Letter letter) {
  ptx::store_whole(place, cuda::std::bit_cast<ulonglong2>(letter));
}

/// The call's number, for all threads of a block. A kernel gets it before it lets the next start, and so before any
/// later call can change it.
__device__ __forceinline__ std::uint64_t join_call(const Link& link) {
  const std::uint64_t call = ptx::in_system(link.own->calls).load(kRelaxed);
  __syncthreads_and(call != ~std::uint64_t{0});  // which needs every load's answer
  return call;
}

/// One warp of every block of a call's first kernel does this, with one more than the block has joined, and before it
/// lets the next kernel start.
__device__ __forceinline__ void open_call(const Link& link, std::uint64_t call) {
  if (ptx::lane() == 0 && (gridDim.x == 1 || ptx::count_block(&link.own->started_blocks) == gridDim.x - 1)) {
    ptx::in_system(link.own->calls).store(call, kRelaxed);
    __threadfence();
  }
  __syncwarp();
}

/// Both steps, for all threads.
__device__ __forceinline__ std::uint64_t open_call(const Link& link) {
  const std::uint64_t call = join_call(link) + 1;
  if (ptx::warp() == 0) open_call(link, call);
  __syncthreads();
  return call;
}

__device__ __forceinline__ std::uint32_t fault_of(const Link& link) {
  return ptx::uniform(static_cast<int>(ptx::in_system(link.own->fault).load(kRelaxed)));
}

/// Calls `visit(rank, its control)` in one lane for each rank.
template <class Visit>
__device__ __forceinline__ void for_each_rank(const Link& link, Visit visit) {
#pragma unroll
  for (int first = 0; first < limits::kMaxRanks; first += 32) {
    const int rank = first + ptx::lane();
    if (rank < link.ranks) visit(rank, *reinterpret_cast<Control*>(link.own->memories[rank]));
  }
}

/// Tells every rank before this one goes on without what it needed, so that none trusts what it sends afterwards.
__device__ __forceinline__ void give_up(const Link& link, std::uint32_t fault) {
  if (const std::uint32_t earlier = fault_of(link); earlier != 0) fault = earlier;
  for_each_rank(link, [&](int, Control& control) { ptx::in_system(control.fault).store(fault, kRelaxed); });
  ptx::in_system(*link.report).store(fault, kRelaxed);
  __threadfence_system();
  __syncwarp();
}

/// Until `awaited()`, the rank that a lane still needs something from, is kNobody in all lanes. Gives up, and blames
/// such a rank, once the time is over or the group has failed.
template <class Awaited>
__device__ __forceinline__ void wait(const Link& link, int timeouts, Awaited awaited) {
  constexpr unsigned kTriesPerLook = 32;
  std::uint64_t end = 0;
#pragma unroll 1
  for (unsigned tries = 1;; ++tries) {
    const int rank = __reduce_max_sync(ptx::kWholeWarp, awaited());
    if (rank == kNobody) return;
    if (tries % kTriesPerLook != 0) continue;
    const std::uint64_t now = ptx::nanoseconds();
    if (end == 0) end = now + timeouts * link.timeout_ns;
    if (fault_of(link) != 0 || __any_sync(ptx::kWholeWarp, now > end))
      return give_up(link, Fault::of(Fault::Kind::silent, rank));
  }
}

/// The last of a lane's ranks for which `holds`, or kNobody.
template <class Holds>
__device__ __forceinline__ int find_rank(const Link& link, Holds holds) {
  int found = kNobody;
#pragma unroll
  for (int first = 0; first < limits::kMaxRanks; first += 32) {
    const int rank = first + ptx::lane();
    if (rank < link.ranks && holds(rank)) found = rank;
  }
  return found;
}

__device__ __forceinline__ void greet(const Link& link, std::uint64_t call, int tokens) {
  for_each_rank(link, [&](int, Control& control) {
    post(&control.greetings[call % 2][link.rank], {call, tokens, link.signature});
  });
}

/// For one lane.
__device__ __forceinline__ Letter greeting_of(const Link& link, std::uint64_t call, int rank) {
  return read(&link.own->greetings[call % 2][rank]);
}

/// For all threads of a block. A rank greets once the kernels before its call have ended. This waits for no other
/// rank, and so has no deadline.
__device__ __forceinline__ void wait_for_own_greeting(const Link& link, std::uint64_t call) {
  if (ptx::warp() == 0) {
    while (__any_sync(ptx::kWholeWarp, greeting_of(link, call, link.rank).call != call)) {
    }
    ptx::acquire_in_system();
  }
  __syncthreads();
}

/// Gives up on a rank that makes another kind of call, or that has more tokens than this one has allowed for.
__device__ __forceinline__ void wait_for_greetings(const Link& link, std::uint64_t call, int max_tokens) {
  int odd = kNobody;
  wait(link, 1, [&] {
    return find_rank(link, [&](int rank) {
      if (rank == link.rank) return false;
      const Letter greeting = greeting_of(link, call, rank);
      if (greeting.call == call && (greeting.bits != link.signature || greeting.number > max_tokens)) odd = rank;
      return greeting.call != call;
    });
  });
  odd = __reduce_max_sync(ptx::kWholeWarp, odd);
  if (odd != kNobody) give_up(link, Fault::of(Fault::Kind::disagrees, odd));
}

/// Every block of the sending kernel does this, after its writes. Together they raise the flag by one step.
__device__ __forceinline__ void add_to_rows_sent(const Link& link) {
  const std::uint64_t share = blockIdx.x == 0 ? kFlagStep - (gridDim.x - 1) : 1;
  for_each_rank(link, [&](int, Control& control) {
    ptx::add_after_writes(&control.rows_sent[link.rank], share, link.ranks == 1);
  });
}

/// The value of a flag in that call, while so many parts are `left`.
__device__ __forceinline__ std::uint64_t level(std::uint64_t call, int left = 0) { return call * kFlagStep - left; }

/// Tells the other ranks of all the writes that the warp has observed.
__device__ __forceinline__ void raise_all_sent(const Link& link, std::uint64_t to) {
  for_each_rank(link, [&](int rank, Control& control) {
    if (rank != link.rank) ptx::raise_after_writes(&control.all_sent[link.rank], to);
  });
}

/// Afterwards the warp sees what each rank but `skipped` wrote before it raised its flag.
__device__ __forceinline__ void wait_for_flags(const Link& link, Flags& flags, std::uint64_t wanted, int timeouts = 1,
                                               int skipped = kNobody) {
  wait(link, timeouts, [&] {
    return find_rank(link,
                     [&](int rank) { return rank != skipped && ptx::in_system(flags[rank]).load(kRelaxed) < wanted; });
  });
  ptx::acquire_in_system();
  __syncwarp();
}

__device__ __forceinline__ void wait_for_rows_sent(const Link& link, std::uint64_t call) {
  wait_for_flags(link, link.own->rows_sent, level(call));
}

__device__ __forceinline__ void wait_for_all_sent(const Link& link, std::uint64_t wanted) {
  wait_for_flags(link, link.own->all_sent, wanted, kTimeoutsForResults, link.rank);
}

/// Whether what this warp has read may be wrong. If so, the host learns of it.
__device__ __forceinline__ bool has_failed(const Link& link) {
  ptx::acquire_in_system();
  __syncwarp();
  const std::uint32_t fault = fault_of(link);
  if (fault != 0) ptx::in_system(*link.report).store(fault, kRelaxed);
  return fault != 0;
}

/// For all threads of a kernel, after their writes. True in the first warp of the block that comes last.
__device__ __forceinline__ bool finishes_last(const Link& link) {
  __syncthreads();
  if (ptx::warp() != 0) return false;
  const std::uint32_t place = ptx::lane() == 0 ? ptx::count_block(&link.own->finished_blocks) : 0;
  __syncwarp();
  return ptx::uniform(static_cast<int>(place)) == gridDim.x - 1;
}

/// For all threads of a kernel that follows the one that sends. Returns whether all that the ranks sent is here.
__device__ __forceinline__ bool close_call(const Link& link) {
  const std::uint64_t call = join_call(link);
  // The block that comes first is sure to be resident.
  const bool draws = threadIdx.x == 0 && link.ranks > 1;
  const bool first = __any_sync(ptx::kWholeWarp, draws && ptx::count_block(&link.own->started_blocks) == 0);
  ptx::wait_for_previous_kernel();
  if (first) raise_all_sent(link, level(call));
  if (ptx::warp() == 0) wait_for_all_sent(link, level(call));
  __syncthreads();
  ptx::allow_next_kernel();
  return !has_failed(link);
}

}  // namespace moesaic::peer
