#pragma once

#include <cstddef>
#include <cstdint>

#include "moesaic/launch.hpp"
#include "parallel/jobs.hpp"
#include "peer/link.hpp"

/// The kernels of AllToAll. Their GPU is current.
namespace moesaic::parallel {

/// A Plan's tensors.
struct PlanView {
  enum Row : std::uint8_t { kSentEnds, kReceivedEnds, kOwnStarts, kTheirStarts, kRows };

  std::int32_t* index;
  std::int32_t* ranks;
  std::int32_t* offsets;
  int fan_out;
  int tokens;
};

struct Preparing {
  peer::Link link;
  PlanView plan;
  Tensor ids;
  int slots;
  int slots_in_run;
  int tp;
  std::size_t counts;  ///< in every rank's memory: peer::Letter [even or odd call][sender][receiver]
};

struct Dispatching {
  struct Carried {
    Field source;
    std::size_t inbox;  ///< in every rank's memory
    std::byte* received;
  };

  peer::Link link;
  PlanView plan;
  Carried fields[limits::kMaxFields];
  int field_count;
  int ids_field;  ///< or -1
  int capacity;
  bool stays_in_inbox;  ///< no field is to be copied out
};

/// The first half of `combine`. `sum_returned` is the second.
struct Returning {
  peer::Link link;
  PlanView plan;
  Field rows;
  int row_count;
  std::size_t returned;  ///< in every rank's memory
  int returned_rows;     ///< that it has room for
};

void run_prepare(const Preparing& call, const Launch& launch);
void run_dispatch(const Dispatching& call, Device gpu, const Launch& launch);
void run_return(const Returning& call, Device gpu, const Launch& launch);
void sum_returned(const peer::Link& link, const PlanView& plan, const Tensor& rows, const Tensor& out,
                  const Launch& launch);

void load_prepare_kernel();
void load_sum_kernel();
void load_moving_kernels();

}  // namespace moesaic::parallel
