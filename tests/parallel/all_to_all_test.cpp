#if MOESAIC_CUDA

#include "moesaic/all_to_all.hpp"

#include <algorithm>
#include <deque>

#include "base/check.hpp"
#include "bench/gpu.hpp"
#include "parallel/stream_ranks.hpp"
#include "support/device_test.hpp"

namespace moesaic::test {
namespace {

constexpr int kHidden = 608;
constexpr int kCapacity = 1100;  // more than a block of `prepare` has threads

struct Setting {
  int ranks;
  int slots;
  int top_k;
  int tp = 1;
  bool zero_copy = false;

  [[nodiscard]] AllToAllOptions options() const { return {slots, top_k, 2 * kHidden + 8 * top_k + 92 + 7, kHidden}; }

  [[nodiscard]] bool holds(int rank, std::int64_t id) const {
    return id >= 0 && id < slots && id / ceil_div(slots, ranks / tp) == rank / tp;
  }
};

/// One rank's tensors. x holds small integers, so that sums of it are exact.
struct Traveller {
  Traveller(const AllToAll& exchange, const Setting& setting, std::int64_t tokens, int seed, Device gpu,
            int capacity = kCapacity)
      : index(DType::i32, gpu, {tokens, exchange.fan_out()}),
        ranks(DType::i32, gpu, {tokens, exchange.fan_out()}),
        offsets(DType::i32, gpu, {4, setting.ranks}),
        out(DType::bf16, gpu, {tokens, kHidden}) {
    Random random(seed);
    const int last_id = seed % 2 == 0 ? setting.slots : 0;  // some ranks send everything to the first
    kept = {Buffer::copy_of(random.integers(DType::bf16, {tokens, kHidden + 8}, -7, 7), gpu),
            Buffer::copy_of(random.integers(DType::i64, {tokens, setting.top_k}, -1, last_id), gpu),
            Buffer::copy_of(random.integers(DType::u8, {tokens, 92}, 0, 254), gpu),
            Buffer::copy_of(random.integers(DType::u8, {tokens, 8}, 0, 254), gpu)};
    fields = {kept[0].slice(1, 0, kHidden), kept[1], kept[2], kept[3].slice(1, 1, 7)};
    received = exchange.inbox(fields, capacity);
    for (Tensor& room : received) {
      if (!setting.zero_copy) room = rooms.emplace_back(room.dtype, gpu, Shape{room.shape[0], room.shape[1]});
      fill_bytes(room, room.dtype == DType::i64 ? 0 : 0xFF, nullptr);
    }
  }

  [[nodiscard]] Plan plan() const { return {index, ranks, offsets}; }

  void enqueue(const AllToAll& exchange, const Launch& launch) const {
    exchange.prepare(fields[1], plan(), launch);
    exchange.dispatch(plan(), fields, received, 1, launch);
    exchange.combine(plan(), received[0], out, launch);
  }

  Guarded index;
  Guarded ranks;
  Guarded offsets;
  Guarded out;
  std::vector<Buffer> kept;
  std::deque<Guarded> rooms;
  std::vector<Tensor> fields;
  std::vector<Tensor> received;
};

/// Whether each of a rank's tokens goes to each rank: [token][rank].
std::vector<std::vector<bool>> destinations(const Setting& setting, const Traveller& sender) {
  const std::vector<std::int64_t> ids = to_integers(sender.fields[1]);
  std::vector<std::vector<bool>> goes(sender.out.shape[0], std::vector<bool>(setting.ranks));
  for (std::size_t pair = 0; pair < ids.size(); ++pair) {
    for (int rank = 0; rank < setting.ranks; ++rank) {
      if (setting.holds(rank, ids[pair])) goes[pair / setting.top_k][rank] = true;
    }
  }
  return goes;
}

/// Each field holds the rows that it must, and not a byte more: the fewest that can be sent.
void check_exchange(const Setting& setting, const std::deque<Traveller>& all) {
  std::vector<std::array<std::vector<std::uint8_t>, 4>> expected(setting.ranks);
  for (const Traveller& sender : all) {
    const auto goes = destinations(setting, sender);
    for (std::size_t field = 0; field < 4; ++field) {
      const std::vector<std::uint8_t> bytes = to_bytes(sender.fields[field]);
      for (std::size_t token = 0; token < goes.size(); ++token) {
        const auto row = std::span(bytes).subspan(token * (bytes.size() / goes.size()), bytes.size() / goes.size());
        for (int rank = 0; rank < setting.ranks; ++rank) {
          if (goes[token][rank]) expected[rank][field].insert(expected[rank][field].end(), row.begin(), row.end());
        }
      }
    }
    std::vector<float> sums = to_floats(sender.fields[0]);
    for (std::size_t i = 0; i < sums.size(); ++i)
      sums[i] *= static_cast<float>(std::ranges::count(goes[i / kHidden], true));
    EXPECT_TRUE(to_floats(sender.out) == sums && sender.out.guards_intact());
  }
  for (int rank = 0; rank < setting.ranks; ++rank) {
    EXPECT_EQ(to_integers(all[rank].offsets)[2 * setting.ranks - 1], expected[rank][2].size() / 92);
    for (std::size_t field = 0; field < 4; ++field) {
      expected[rank][field].resize(all[rank].received[field].bytes(), 0xFF);
      EXPECT_TRUE(to_bytes(all[rank].received[field]) == expected[rank][field])
          << "rank " << rank << ", field " << field;
    }
    for (const Guarded& room : all[rank].rooms) EXPECT_TRUE(room.guards_intact());
  }
}

using Exchanges = DeviceTest;
ON_GPU(Exchanges);

TEST_P(Exchanges, CarryAnyFieldsOnceToEachRankAndBackP1P2P3P4) {
  for (const Setting setting :
       {Setting{1, 5, 3}, Setting{8, 256, 8, 1, true}, Setting{3, 10, 1}, Setting{6, 7, 5, 2}, Setting{8, 60, 32}}) {
    SCOPED_TRACE(fmt::format("{} ranks, top {}", setting.ranks, setting.top_k));
    StreamRanks ranks(setting.ranks, {.max_tokens = kCapacity, .tp = setting.tp}, device());
    const auto exchanges =
        ranks.together([&](const Parallel& parallel) { return AllToAll(parallel, setting.options(), device()); });
    for (const int seed : {0, 1}) {
      std::deque<Traveller> all;
      std::vector<std::function<void()>> graphs;
      for (int rank = 0; rank < setting.ranks; ++rank) {
        all.emplace_back(exchanges[rank], setting, std::array{kCapacity, 1, 0, 37}[(rank + seed) % 4], rank, device());
        const Launch launch = ranks.launch(rank);
        graphs.push_back(bench::gpu::capture([&] { all[rank].enqueue(exchanges[rank], launch); }, launch.stream));
      }
      ranks.run([&](int rank) { seed == 0 ? all[rank].enqueue(exchanges[rank], ranks.launch(rank)) : graphs[rank](); },
                3);
      ASSERT_TRUE(ranks.are_well());
      check_exchange(setting, all);
    }
  }
}

TEST_P(Exchanges, RunOnTheMostRanks) {
  const Setting setting{64, 256, 8, 1, true};
  StreamRanks ranks(setting.ranks, {.max_tokens = 8}, device());
  const auto exchanges =
      ranks.together([&](const Parallel& parallel) { return AllToAll(parallel, setting.options(), device()); });
  std::deque<Traveller> all;
  for (int rank = 0; rank < setting.ranks; ++rank)
    all.emplace_back(exchanges[rank], setting, rank % 9, rank, device(), 8);
  ranks.run_in_lock_step([&](int rank) { all[rank].enqueue(exchanges[rank], ranks.launch(rank)); });
  ASSERT_TRUE(ranks.are_well());
  check_exchange(setting, all);
}

TEST_P(Exchanges, NameASilentRankAndGiveNaNsP5) {
  for (int round = 0; round < 6; ++round) {
    const int steps = round / 2;
    const Setting setting{3, 6, 2, 1, round % 2 == 1};
    StreamRanks ranks(3, {.max_tokens = kCapacity, .timeout = std::chrono::milliseconds(200)}, device());
    const auto exchanges =
        ranks.together([&](const Parallel& parallel) { return AllToAll(parallel, setting.options(), device()); });
    std::deque<Traveller> all;
    for (int rank = 0; rank < 3; ++rank) all.emplace_back(exchanges[rank], setting, 20, 2 * rank, device());
    for (const Traveller& own : all) {
      for (const Tensor& result : {Tensor(own.out), own.received[0]}) fill_bytes(result, 0, nullptr);
    }
    ranks.run([&](int rank) {
      const Traveller& own = all[rank];
      if (rank != 2) return own.enqueue(exchanges[rank], ranks.launch(rank));
      if (steps > 0) exchanges[2].prepare(own.fields[1], own.plan(), ranks.launch(2));
      if (steps > 1) exchanges[2].dispatch(own.plan(), own.fields, own.received, 1, ranks.launch(2));
    });
    for (const int rank : {0, 1}) {
      EXPECT_EQ(ranks.parallels[rank].failure().value_or(Failure{}).rank, 2) << "after " << steps << " steps";
      EXPECT_THAT(to_floats(all[rank].out), ::testing::Each(::testing::IsNan()));
      EXPECT_EQ(std::ranges::all_of(to_floats(all[rank].received[0]), [](float v) { return std::isnan(v); }),
                steps < 2);
    }
  }
}

TEST_P(Exchanges, RefuseWhatDoesNotFitA1A4) {
  const Setting setting{1, 5, 3};
  const StreamRanks ranks(1, {.max_tokens = kCapacity}, device());
  const AllToAll exchange(ranks.parallels[0], setting.options(), device());
  const Traveller own(exchange, setting, 4, 0, device());
  const std::vector<Tensor> nine(9, own.fields[3]);
  EXPECT_REFUSED(exchange.dispatch(own.plan(), nine, nine), "9 fields", "1 to 8");
  EXPECT_REFUSED(exchange.inbox(std::vector(2, own.fields[0]), 4), "token_bytes");
  EXPECT_REFUSED(exchange.inbox(own.fields, kCapacity + 1), "capacity is 1101");
  EXPECT_REFUSED(exchange.dispatch(own.plan(), own.fields, exchange.inbox(own.fields, 3)), "4 tokens", "capacity is 3");
  EXPECT_REFUSED(exchange.dispatch(own.plan(), own.fields, own.received, 4), "ids_field is 4");
  EXPECT_REFUSED(exchange.dispatch(own.plan(), exchange.inbox(own.fields, 4), own.received), "overlaps the inbox");
  EXPECT_REFUSED(exchange.prepare(own.fields[1].slice(1, 0, 2), own.plan()), "ids has shape [4, 2]");
  EXPECT_REFUSED(AllToAll(ranks.parallels[0], setting.options(), Device::cpu()), "needs GPUs");
  own.enqueue(exchange, {});
  check_exchange(setting, {own});
}

}  // namespace
}  // namespace moesaic::test

#endif
