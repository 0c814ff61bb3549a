#pragma once

namespace moesaic::limits {

inline constexpr int kMaxExperts = 1024;
inline constexpr int kMaxTopK = 32;
/// Hidden and intermediate sizes are multiples of kWidthStep, up to kMaxWidth.
inline constexpr int kWidthStep = 32;
inline constexpr int kMaxWidth = 65536;
/// Longer inputs run in chunks of this many tokens inside one call, so the workspace stops growing here.
inline constexpr int kChunkTokens = 16384;
/// In unreduced output, each expert's rows start at a multiple of this.
inline constexpr int kRowAlignment = 8;

}  // namespace moesaic::limits
