#include "moesaic/parallel.hpp"

#include <algorithm>

#include "core/cuda.hpp"
#include "core/names.hpp"
#include "parallel/agreement.hpp"
#include "parallel/layer.hpp"
#include "parallel/slot_table.hpp"

namespace moesaic {
namespace {

using parallel::Fact;
using parallel::Group;

constexpr auto kExchanges = names<Exchange>("exchange", "auto", "all_gather", "all_to_all");

std::vector<int> first_placement(const Group& group, int experts) {
  const std::vector<int>& given = group.options().placement;
  if (given.empty()) return even_placement(experts, group.runs());
  check_placement(given, experts, group.runs());
  return given;
}

int expert_count(const Group& group, const Block& block) {
  if (block.router_weight) return static_cast<int>(block.router_weight->shape[0]);
  const std::vector<int>& placement = group.options().placement;
  if (!placement.empty()) return std::ranges::max(placement) + 1;
  const ExpertsSpec& spec = block.experts.spec();
  require(spec.total_experts > 0, "a parallel block without router_weight needs total_experts");
  return spec.total_experts;
}

void check_share(const Block& block, const Share& share, int experts) {
  ExpertsSpec spec = block.experts.spec();
  require(spec.experts == std::ssize(share.experts), "this rank holds {} experts, but its share is the {} experts [{}]",
          spec.experts, share.experts.size(), fmt::join(share.experts, ", "));
  require(spec.first_expert == 0 || spec.first_expert == share.first_slot || spec.first_expert == share.experts.front(),
          "first_expert is {}, but this rank's share starts with expert {}", spec.first_expert, share.experts.front());
  spec.first_expert = 0;
  spec.total_experts = experts;
  Block alone = block;
  alone.experts = Experts(spec, block.experts.storage());
  alone.check();
}

std::vector<Fact> facts_of(const ParallelOptions& options, const Block& block, int experts) {
  const ExpertsSpec& spec = block.experts.spec();
  const std::array encoding{static_cast<int>(spec.format), static_cast<int>(spec.math),
                            static_cast<int>(spec.scale_dtype), int{spec.static_scales}};
  return {Fact::digest("moesaic's version", std::as_bytes(std::span(MOESAIC_VERSION))),
          {"max_tokens", options.max_tokens},
          {"tp", options.tp},
          {"same_tokens", options.same_tokens},
          {"exchange", static_cast<int>(options.exchange), true},
          Fact::digest("placement", std::as_bytes(std::span(options.placement))),
          {"the number of experts", experts},
          {"top_k", block.router.top_k},
          {"the hidden size", spec.hidden},
          {"the intermediate size", spec.intermediate},
          Fact::digest("the format", std::as_bytes(std::span(encoding))),
          {"the number of shared experts", block.shared.has_value()}};
}

/// The ranks' types travel too, since one that misread another's rows would give nonsense.
std::vector<std::int64_t> gather_counts(const parallel::Layer& layer) {
  const auto types = static_cast<std::int64_t>(layer.x.dtype) << 8 | static_cast<std::int64_t>(layer.out.dtype);
  const std::vector<std::int64_t> all = layer.group.gather(std::array{layer.x.shape[0], types}, layer.launch.stream);
  std::vector<std::int64_t> counts;
  for (std::size_t rank = 0; 2 * rank < all.size(); ++rank) {
    require(all[2 * rank + 1] == all[1], "ranks 0 and {} disagree on the type of x or of out", rank);
    counts.push_back(all[2 * rank]);
  }
  return counts;
}

std::vector<std::int64_t> checked_counts(const Group& group, std::int64_t own, std::span<const std::int64_t> given) {
  require(std::ssize(given) == group.ranks(), "all_rank_num_tokens has {} counts, but there are {} ranks", given.size(),
          group.ranks());
  require(given[group.rank()] == own, "all_rank_num_tokens gives rank {} {} tokens, but x has {}", group.rank(),
          given[group.rank()], own);
  require(std::ranges::min(given) >= 0, "all_rank_num_tokens holds {}, but must hold counts", std::ranges::min(given));
  return {given.begin(), given.end()};
}

}  // namespace

std::string_view name_of(Exchange exchange) { return kExchanges.name_of(exchange); }
Exchange parse_exchange(std::string_view name) { return kExchanges.parse(name); }

Parallel::Parallel(std::shared_ptr<Transport> transport, ParallelOptions options)
    : group_(std::make_shared<Group>(std::move(transport), std::move(options))) {}

const ParallelOptions& Parallel::options() const { return group_->options(); }

Share Parallel::share(int experts) const {
  const std::vector<int> placement = first_placement(*group_, experts);
  const int in_run = group_->slots_in_run(experts);
  const int first = group_->run_of(group_->rank()) * in_run;
  std::vector<int> held(placement.begin() + first, placement.begin() + first + in_run);
  std::erase(held, kEmptySlot);
  return {held, {group_->rank() % options().tp, options().tp}, first, static_cast<int>(placement.size())};
}

ExchangeChoice Parallel::exchange_for(int top_k, bool counts_given) const {
  if (options().same_tokens) return {Exchange::automatic, "no token travels, and the ranks' sums are added up"};
  if (options().exchange != Exchange::automatic) return {options().exchange, "it was asked for"};
  if (counts_given) return {Exchange::all_gather, "with token counts, the host need not wait for it"};
  if (group_->runs() <= top_k) return {Exchange::all_gather, "a token's choices reach most ranks anyway"};
  return {Exchange::all_to_all, "more ranks split the experts than a token has choices"};
}

std::size_t Parallel::buffer_bytes(const Block& block) const { return parallel::BufferLayout(*group_, block).bytes; }

ParallelBlock Parallel::adopt(const Block& block, Stream stream) const {
  const Device device = block.experts.device();
  const DeviceGuard guard(device);
  const int experts = expert_count(*group_, block);
  // Only the counters at first, so that a rank with absurd options still gets to say so.
  group_->reserve(device, Workspace::kCounterBytes, stream);
  agree(*group_, facts_of(options(), block, experts), stream);
  check_share(block, share(experts), experts);
  group_->reserve(device, buffer_bytes(block), stream);

  ParallelBlock result{*this, block, Buffer::allocate(DType::i32, device, {experts, 1 + group_->runs()})};
  if (!options().placement.empty())
    fill_bytes(result.loads.emplace(Buffer::allocate(DType::i64, device, {experts})), 0, stream);
  parallel::write_slot_table(first_placement(*group_, experts), result.slots, stream);
  return result;
}

void ParallelBlock::forward(const BlockInput& input, const Tensor& out, const ParallelCall& call,
                            const Launch& launch) const {
  Group& group = *parallel.group_;
  const parallel::Layer layer(group, *this, input, out, launch);
  const DeviceGuard guard(out.device);
  if (group.options().same_tokens) {
    require(call.all_rank_tokens.empty(), "all_rank_num_tokens is given, but all ranks have the same tokens");
    return run_on_same_tokens(layer, call.partial);
  }
  require(!call.partial, "a partial sum needs same_tokens");
  const bool counts_given = !call.all_rank_tokens.empty();
  const Exchange exchange = parallel.exchange_for(layer.top_k, counts_given).exchange;
  require((counts_given && exchange == Exchange::all_gather) || !is_capturing(out.device, launch.stream),
          "the host cannot wait for counts while a graph is captured; that needs all_rank_num_tokens and all_gather");
  run_on_own_tokens(
      layer, counts_given ? checked_counts(group, out.shape[0], call.all_rank_tokens) : gather_counts(layer), exchange);
}

}  // namespace moesaic
