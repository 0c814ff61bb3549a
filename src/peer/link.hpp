#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "base/portable.hpp"
#include "moesaic/limits.hpp"

/// Ranks that write into each other's GPU memory. docs/peer-protocol.md gives the order of the writes, and why it
/// holds.
namespace moesaic::peer {

/// Sixteen bytes that arrive whole. They name their call, so their reader needs no flag and no fence.
struct alignas(16) Letter {
  std::uint64_t call;
  std::int32_t number;
  std::uint32_t bits;
};

/// Why a group has failed, in one word that is zero until it does.
struct Fault {
  enum class Kind : std::uint8_t { none, silent, disagrees };
  static constexpr int kUnknownRank = 0xFF;

  static constexpr MOESAIC_SHARED std::uint32_t of(Kind kind, int rank) {
    return static_cast<std::uint32_t>(kind) << 8 | static_cast<std::uint32_t>(rank);
  }
  static constexpr Kind kind(std::uint32_t word) { return static_cast<Kind>(word >> 8); }
  static constexpr int rank(std::uint32_t word) { return static_cast<int>(word & 0xFF); }
};

/// Sets every bit, which is NaN in any float and -1 in any integer. Each of `threads` takes its share of the words.
template <class Word>
MOESAIC_SHARED void spoil(std::byte* data, std::int64_t bytes, std::int64_t thread, std::int64_t threads) {
  Word ones;
  std::memset(&ones, 0xFF, sizeof(ones));
  for (; thread * std::int64_t{sizeof(Word)} < bytes; thread += threads) reinterpret_cast<Word*>(data)[thread] = ones;
}

/// For each rank, a count that reaches kFlagStep times a call's number once it has finished some kind of writing.
/// Until then it is short by the parts that are left.
using Flags = std::uint64_t[limits::kMaxRanks];
inline constexpr std::uint64_t kFlagStep = 1 << 10;

/// The start of each rank's memory. Only rank r writes entry r of the first three.
struct alignas(256) Control {
  Letter greetings[2][limits::kMaxRanks];  ///< for even and odd calls: the rank's token count and signature
  Flags rows_sent;
  Flags all_sent;
  alignas(128) std::uint32_t fault;
  alignas(128) std::uint64_t calls;  ///< that have been opened
  std::uint32_t started_blocks;      ///< with the next, of one kernel; zero between kernels
  std::uint32_t finished_blocks;
  alignas(128) std::byte* memories[limits::kMaxRanks];  ///< as this rank has mapped them
};

/// One rank's end of one call.
struct Link {
  Control* own = nullptr;
  std::uint32_t* report = nullptr;  ///< the fault again, where the host can read it
  std::uint64_t timeout_ns = 0;
  int rank = 0;
  int ranks = 0;
  std::uint32_t signature = 0;  ///< a digest of what all ranks must agree on
};

/// A chunk of the rows that the ranks send to this one's experts. Row t · ranks + r belongs to rank r's token t, so few
/// tokens fill the first rows only.
struct Delivery {
  Link link;
  const Letter* choices[2];  ///< for even and odd calls, by pair: the slot here or -1, and the gate
  std::byte* rows;           ///< as the first GEMM reads them, each followed by its scales
  int row_pitch;
  int first_token;
  std::size_t results;  ///< where the chunk's first result goes in its sender's memory
  int result_pitch;
  /// The kernel before this call is the one that sends, which need only have begun.
  bool follows_sender;
  bool shares_gpu;  ///< so the next kernel's blocks must not take SMs while this one waits

  /// The last chunk's kernel also sums the results that come back for this rank's tokens.
  bool sums;
  bool marked;  ///< their places hold a mark until they come
  int own_tokens;
  int most_tokens;  ///< that this rank has allowed any to have
  int returns;      ///< for each token
  std::byte* returned;
  const void* targets;  ///< hopper::Target [token][return]
};

}  // namespace moesaic::peer
