#pragma once

#include <span>
#include <vector>

/// A placement gives each slot's expert. Slots are cut into equal runs, one for each of the ranks that split the
/// experts. Every expert has a slot, and a busy one may have several, which then take its tokens in turn.
namespace moesaic {

/// A slot of the default placement that holds nothing, where the ranks do not divide the experts.
inline constexpr int kEmptySlot = -1;

/// Experts in order, as evenly as they go.
std::vector<int> even_placement(int experts, int ranks);

/// Spreads `loads`, one for each expert, as evenly as it can over `ranks` with `slots` slots in all.
std::vector<int> plan_placement(std::span<const double> loads, int slots, int ranks);

/// Throws unless `placement` can serve `experts` on `ranks`.
void check_placement(std::span<const int> placement, int experts, int ranks);

}  // namespace moesaic
