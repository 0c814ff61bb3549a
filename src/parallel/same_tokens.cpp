#include "parallel/layer.hpp"

namespace moesaic::parallel {
namespace {

/// A reduce-scatter and an all-gather, so that each row is rounded once and is the same on every rank.
void all_reduce(const Layer& layer, const Tensor& partial, std::span<const Range> owned, const std::byte* shared) {
  Group& group = layer.group;
  const Tensor own = owned[group.rank()].of(partial);
  const std::vector<std::int64_t> counts(group.ranks(), own.shape[0]);
  layer.sum(layer.return_rows(partial, owned, counts), {nullptr, group.runs()}, shared, own);

  std::vector<Message> sends;
  std::vector<Message> receives;
  for (int rank = 0; rank < group.ranks(); ++rank) {
    sends.push_back({rank, bytes_of(own)});
    receives.push_back({rank, bytes_of(owned[rank].of(partial))});
  }
  group.exchange(sends, receives, layer.launch.stream);
}

void run_chunk(const Layer& layer, Range chunk, bool leaves_sum) {
  const Group& group = layer.group;
  const Routed routed = layer.route(chunk, {nullptr, group.runs()});
  const Tensor partial = layer.rows(layer.layout.partial, chunk.count);
  layer.run_experts(chunk.of(layer.x), routed.ids, routed.gates, partial);

  std::vector<Range> owned;
  for (int rank = 0; rank < group.ranks(); ++rank) owned.push_back(Range::part(chunk.count, group.ranks(), rank));
  const Range own = owned[group.rank()];
  const std::byte* shared = layer.run_shared({chunk.first + own.first, own.count}, routed.rows(own));
  if (!leaves_sum) {
    all_reduce(layer, partial, owned, shared);
  } else if (shared != nullptr) {
    layer.sum(std::array{own.of(partial)}, {nullptr, 1}, shared, own.of(partial));
  }
  copy(partial, chunk.of(layer.out), layer.launch.stream);
}

}  // namespace

void run_on_same_tokens(const Layer& layer, bool partial) {
  const std::int64_t tokens = layer.x.shape[0];
  const auto chunks = ceil_div<std::int64_t>(tokens, layer.group.options().max_tokens);
  for (std::int64_t index = 0; index < chunks; ++index) run_chunk(layer, Range::part(tokens, chunks, index), partial);
}

}  // namespace moesaic::parallel
