#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "formats/elements.hpp"
#include "moesaic/limits.hpp"
#include "parallel/slots.hpp"
#include "peer/link.hpp"

/// The work around an exchange, as jobs of base/jobs.hpp.
namespace moesaic::parallel {

/// Sixteen bytes, which is what every row's address and length are multiples of.
struct alignas(16) Piece {
  std::uint8_t bytes[16];
};

MOESAIC_SHARED Piece load_piece(const std::byte* source) {
#ifdef __CUDA_ARCH__
  return *reinterpret_cast<const Piece*>(source);
#else
  Piece piece;
  std::memcpy(&piece, source, sizeof(piece));
  return piece;
#endif
}

MOESAIC_SHARED void store_piece(std::byte* target, const Piece& piece) {
#ifdef __CUDA_ARCH__
  *reinterpret_cast<Piece*>(target) = piece;
#else
  std::memcpy(target, &piece, sizeof(piece));
#endif
}

/// Where a token's row lies among those for one run of slots.
struct Positions {
  static constexpr int kNowhere = -1;

  std::int32_t* table;  ///< [token][run]; null if every token goes to every run, in order
  int runs;

  [[nodiscard]] MOESAIC_SHARED std::int64_t of(std::int64_t token, int run) const {
    return table != nullptr ? table[token * runs + run] : token;
  }
};

/// For each token: turns its experts into slots, counts them, and gives it a position for each run that it goes to.
struct AssignSlots {
  std::int64_t size;
  std::int32_t* ids;
  int top_k;
  SlotTable slots;
  const std::int32_t* token_count;  ///< of the whole batch, or null
  std::int64_t first_token;
  std::int32_t* shared_ids;  ///< 0, or -1 for padding
  Positions positions;
  std::int64_t* run_counts;

  MOESAIC_SHARED void operator()(std::int64_t token) const {
    std::uint64_t runs = 0;
    for (std::int32_t* id = ids + token * top_k; id < ids + (token + 1) * top_k; ++id) {
      if (*id < 0) continue;
      slots.count(*id);
      *id = slots.slot_of(*id, static_cast<int>(token));
      runs |= std::uint64_t{1} << (*id / slots.slots_in_run);
    }
    const bool padding = token_count != nullptr && first_token + token >= *token_count;
    shared_ids[token] = padding ? -1 : 0;
    for (int run = 0; positions.table != nullptr && run < positions.runs; ++run) {
      const bool goes = (runs >> run & 1) != 0;
      positions.table[token * positions.runs + run] =
          goes ? static_cast<std::int32_t>(count_one(run_counts[run])) : Positions::kNowhere;
    }
  }
};

/// A row of bytes for each token.
struct Field {
  const std::byte* data = nullptr;
  std::int64_t stride = 0;
  int bytes = 0;

  static Field of(const Tensor& matrix) {
    const auto element = static_cast<std::int64_t>(size_of(matrix.dtype));
    return {static_cast<const std::byte*>(matrix.data), matrix.strides[0] * element,
            static_cast<int>(matrix.shape[1] * element)};
  }
};

/// For each piece of each token's record: gathers it from the fields, and writes it wherever the token goes.
struct PackRecords {
  static constexpr int kSmallFields = 3;

  std::int64_t size;
  int record_pieces;
  Field x;
  Field small[kSmallFields];  ///< they follow x, with no gaps
  Positions positions;
  std::byte* targets[limits::kMaxRanks];  ///< by run

  MOESAIC_SHARED void operator()(std::int64_t index) const {
    const std::int64_t token = index / record_pieces;
    const auto offset = static_cast<int>(index % record_pieces * sizeof(Piece));
    Piece piece{};
    if (offset < x.bytes) {
      piece = load_piece(x.data + token * x.stride + offset);
    } else {
      for (int i = 0; i < static_cast<int>(sizeof(Piece)); ++i)
        piece.bytes[i] = small_byte(token, offset - x.bytes + i);
    }
    for (int run = 0; run < positions.runs; ++run) {
      const std::int64_t position = positions.of(token, run);
      if (position >= 0) store_piece(targets[run] + position * record_pieces * sizeof(Piece) + offset, piece);
    }
  }

  [[nodiscard]] MOESAIC_SHARED std::uint8_t small_byte(std::int64_t token, int offset) const {
    for (const Field& field : small) {
      if (offset < field.bytes) return static_cast<std::uint8_t>(field.data[token * field.stride + offset]);
      offset -= field.bytes;
    }
    return 0;
  }
};

/// For each piece of each token's output: adds up the ranks' rows for it in the order of the ranks, and then the
/// addend.
struct SumRows {
  static constexpr int kColumns = sizeof(Piece) / 2;

  std::int64_t size;
  int row_pieces;
  bool fp16;
  int tp;
  Positions positions;
  const std::byte* sources[limits::kMaxRanks];  ///< dense rows, by rank
  const std::byte* addend;                      ///< dense rows, or null
  std::byte* out;
  std::int64_t out_stride;

  MOESAIC_SHARED void operator()(std::int64_t index) const {
    const std::int64_t token = index / row_pieces;
    const std::int64_t offset = index % row_pieces * static_cast<std::int64_t>(sizeof(Piece));
    float sums[kColumns] = {};
    std::uint16_t codes[kColumns];
    const auto add = [&](const std::byte* rows, std::int64_t row) {
      const Piece piece = load_piece(rows + row * row_pieces * sizeof(Piece) + offset);
      std::memcpy(codes, &piece, sizeof(piece));
      for (int i = 0; i < kColumns; ++i) sums[i] += fp16 ? from_fp16(codes[i]) : from_bf16(codes[i]);
    };
    for (int rank = 0; rank < positions.runs * tp; ++rank) {
      if (const std::int64_t position = positions.of(token, rank / tp); position >= 0) add(sources[rank], position);
    }
    if (addend != nullptr) add(addend, token);
    for (int i = 0; i < kColumns; ++i) codes[i] = fp16 ? to_fp16(sums[i]) : to_bf16(sums[i]);
    Piece piece;
    std::memcpy(&piece, codes, sizeof(piece));
    store_piece(out + token * out_stride + offset, piece);
  }
};

/// What a GPU tells the host of its rounds.
struct RoundNotes {
  std::int64_t steps;     ///< odd within a round
  std::uint64_t awaited;  ///< its ranks
  std::int64_t receipts[limits::kMaxRanks];
};

/// Enters or leaves a round with the `awaited` ranks. One item for each rank.
struct NoteStep {
  std::int64_t size;
  RoundNotes* notes;
  std::int64_t* words;  ///< the steps again, so that they are not read from the host, and the receipt to send
  std::uint64_t awaited;
  std::int64_t receipt;  ///< not zero, and the same on all ranks
  std::uint32_t* fault;  ///< null when entering

  MOESAIC_SHARED void operator()(std::int64_t rank) const {
    if (rank == 0) {
      words[1] = receipt;
      notes->awaited = awaited;
      notes->steps = ++words[0];
    }
    if ((awaited >> rank & 1) == 0) return;
    if (fault == nullptr) {
      notes->receipts[rank] = 0;
    } else if (notes->receipts[rank] != receipt && *fault == 0) {
      *fault = peer::Fault::of(peer::Fault::Kind::disagrees, static_cast<int>(rank));
    }
  }
};

/// Fills 16-bit rows with NaN if the group has failed. Few items, since each reads the host's memory.
struct SpoilIfFailed {
  std::int64_t size;
  const volatile std::uint32_t* fault;
  std::byte* out;
  std::int64_t out_stride;
  std::int64_t rows;
  std::int64_t row_bytes;

  MOESAIC_SHARED void operator()(std::int64_t index) const {
    if (*fault == 0) return;
    for (std::int64_t row = 0; row < rows; ++row) peer::spoil<Piece>(out + row * out_stride, row_bytes, index, size);
  }
};

}  // namespace moesaic::parallel
