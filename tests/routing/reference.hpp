#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <vector>

#include "moesaic/router.hpp"
#include "support/tensors.hpp"

/// Routing in float64 with library sorts. It shares nothing with the router.
namespace moesaic::test {

struct ReferenceRoute {
  std::vector<int> ids;
  std::vector<double> gates;
  /// Whether float32 might order two of the keys that matter differently.
  bool near_tie = false;
};

inline std::vector<double> reference_scores(Score score, std::vector<double> values) {
  const double largest = *std::ranges::max_element(values);
  double total = 0;
  for (const double value : values) total += std::exp(value - largest);
  for (double& value : values) {
    if (score == Score::softmax) value = std::exp(value - largest) / total;
    if (score == Score::sigmoid) value = 1 / (1 + std::exp(-value));
    if (score == Score::sqrt_softplus) value = std::sqrt(std::log1p(std::exp(value)));
  }
  return values;
}

inline std::vector<int> best_first(const std::vector<double>& keys) {
  std::vector<int> order(keys.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{}, [&](int i) { return keys[i]; });
  return order;
}

inline bool nearly_tied(double a, double b) { return a != b && std::abs(a - b) < 4e-6 * std::abs(a); }

inline std::vector<double> reference_gates(const Router& router, const std::vector<double>& scores,
                                           const std::vector<int>& ids) {
  double total = 1e-20;
  for (const int id : ids) total += id < 0 ? 0 : scores[id];
  std::vector<double> gates;
  for (const int id : ids) gates.push_back(id < 0 ? 0 : router.scale * scores[id] / (router.renormalize ? total : 1));
  return gates;
}

/// `bias` is empty if the router has none.
inline ReferenceRoute reference_route(const Router& router, const std::vector<double>& logits,
                                      const std::vector<float>& bias) {
  ReferenceRoute route;
  const std::vector<double> scores = reference_scores(router.score, logits);
  const bool by_score = router.groups || !bias.empty();
  std::vector<double> keys = by_score ? scores : logits;
  for (std::size_t e = 0; e < bias.size(); ++e) keys[e] += bias[e];

  if (router.groups) {
    const auto [count, keep, rank_by] = *router.groups;
    const std::ptrdiff_t size = std::ssize(keys) / count;
    std::vector<double> ranks;
    for (auto first = keys.begin(); first != keys.end(); first += size) {
      std::vector<double> members(first, first + size);
      std::ranges::sort(members, std::greater{});
      ranks.push_back(std::accumulate(members.begin(), members.begin() + rank_by, 0.0));
    }
    const std::vector<int> order = best_first(ranks);
    route.near_tie = keep < count && nearly_tied(ranks[order[keep - 1]], ranks[order[keep]]);
    for (int place = keep; place < count; ++place) {
      std::fill_n(keys.begin() + order[place] * size, size, -std::numeric_limits<double>::infinity());
    }
  }

  const std::vector<int> order = best_first(keys);
  for (int place = 0; by_score && place < router.top_k && place + 1 < std::ssize(order); ++place) {
    route.near_tie = route.near_tie || nearly_tied(keys[order[place]], keys[order[place + 1]]);
  }
  route.ids.assign(order.begin(), order.begin() + router.top_k);
  route.gates = reference_gates(router, scores, route.ids);
  return route;
}

}  // namespace moesaic::test
