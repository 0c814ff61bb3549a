// Launches every kernel of the experts and of the exchanges on little data and few SMs, which compute-sanitizer's
// slower tools need. The other tests hold the results against a reference; here they need only agree.

#include "base/jobs.hpp"
#include "core/layers.hpp"
#include "hopper/planning.hpp"
#include "moesaic/all_to_all.hpp"
#include "parallel/jobs.hpp"
#include "parallel/model.hpp"
#include "parallel/threads.hpp"

namespace moesaic::test {
namespace {

constexpr int kSms = 4;

/// Narrow by cell and by panel, wide, and the widest that a pair of blocks takes.
std::vector<Launch> launches_for(const ExpertsSpec& spec) {
  Schedule paired{256, 384, 1, 32, 2};
  while (!hopper::is_supported(paired, spec)) paired.tile_width -= 32;
  std::vector<Launch> launches;
  for (const Schedule schedule : {Schedule{64, 8, 1, 1, 1}, {128, 16, 1, 32, 1}, {256, 64, 1, 32, 2}, paired}) {
    launches.push_back({.schedule = schedule, .max_sms = kSms});
  }
  launches[0].max_sms = 3 * kSms;  // or no block would idle, and so no GEMM would go by cell
  return launches;
}

using Tour = DeviceTest;
ON_GPU(Tour);

TEST_P(Tour, OfTheExperts) {
  for (const Mode& mode : all_modes()) {
    const Layer layer({.mode = mode, .experts = 2, .hidden = 288, .biases = true});
    const Experts experts = layer.on(device());
    const Batch batch = Batch::random(layer.config, 20, 1);
    const Buffer expected = run_unreduced(experts, batch, {.max_sms = kSms});
    const std::vector<Launch> launches = launches_for(experts.spec());
    for (const Launch& launch : launches) EXPECT_TRUE(same_bits(run(experts, batch, launch), expected)) << mode.name();

    const Buffer x = on_device(batch.x);
    const Buffer counts = on_device(filled(10, DType::i32, {2}));
    const Tensor batches = Tensor::of(x.data, x.dtype, device(), {2, 10, 288});
    experts.batched(batches, {counts}, batches, Workspace(device(), experts.workspace_bytes(20, 1)), launches[1]);
    const Batch by_place{batch.rows(0, 10).x, filled(0, DType::i32, {10, 1}), filled(1, DType::fp32, {10, 1})};
    EXPECT_EQ(to_floats(x.slice(0, 0, 10)), to_floats(run(experts, by_place, launches[1]))) << mode.name();
    EXPECT_TRUE(same_bits(experts.unpack().up.data, layer.weights.up.data)) << mode.name();
  }
}

TEST_P(Tour, OfTheSortAndThePermutedCopy) {
  const Layer layer({.mode = kFp8Block, .experts = 1, .hidden = 128, .intermediate = 2048});
  const Experts experts = layer.on(device());
  const Batch batch = Batch::random(layer.config, 1030, 1);
  const std::vector<Launch> launches = launches_for(experts.spec());
  EXPECT_TRUE(same_bits(run(experts, batch, launches[2]).slice(0, 0, 3), run(experts, batch.rows(0, 3), launches[1])));
}

TEST_P(Tour, OfTheExchanges) {
  const std::shared_ptr<Transport> transport = thread_transports(1)[0];
  for (const Mode& mode : {kBf16, kFp8Block}) {
    const SplitModel model(mode, device(), {.like_shared = true});
    const Buffer x = model.tokens(5, 0);
    for (const Exchange exchange : {Exchange::peer, Exchange::all_to_all}) {
      const ParallelBlock block = model.on(Parallel(transport, {.max_tokens = 8, .exchange = exchange}));
      for (const Launch& launch : launches_for(block.block.experts.spec())) {
        const Guarded out(DType::bf16, device(), {5, kModelHidden});
        block.forward({.x = x}, out, {}, launch);
        EXPECT_TRUE(model.gives({.x = x}, out));
      }
    }
  }

  const AllToAll exchange(Parallel(transport, {.max_tokens = 8}), {4, 2, 64, 32}, device());
  const Buffer x = on_device(Random(1).integers(DType::bf16, {5, 32}, 1, 9));
  const Guarded index(DType::i32, device(), {5, 1});
  const Guarded ranks(DType::i32, device(), {5, 1});
  const Guarded offsets(DType::i32, device(), {4, 1});
  const Guarded rows(DType::bf16, device(), {8, 32});
  const Guarded out(DType::bf16, device(), {5, 32});
  exchange.prepare(on_device(filled(3, DType::i32, {5, 2})), {index, ranks, offsets});
  const std::array<Tensor, 1> fields{x};
  for (const Tensor& received : {Tensor(rows), exchange.inbox(fields, 8)[0]}) {
    exchange.dispatch({index, ranks, offsets}, fields, {&received, 1}, 0);
    exchange.combine({index, ranks, offsets}, received, out);
    EXPECT_TRUE(same_bits(out, x));
  }
}

TEST_P(Tour, OfATransportsDeadline) {
  parallel::RoundNotes start{};
  const Buffer notes = on_device(Tensor::of(&start, DType::u8, Device::cpu(), {sizeof(start)}));
  const Buffer words = on_device(filled(0, DType::i64, {2}));
  const Buffer fault = on_device(filled(0, DType::i32, {1}));
  auto* const word = static_cast<std::uint32_t*>(fault.data);
  for (std::uint32_t* const leaving : {static_cast<std::uint32_t*>(nullptr), word}) {
    run_job(parallel::NoteStep{2, static_cast<parallel::RoundNotes*>(notes.data),
                               static_cast<std::int64_t*>(words.data), 0b10, 7, leaving},
            device(), nullptr);
  }
  EXPECT_EQ(to_integers(fault)[0], peer::Fault::of(peer::Fault::Kind::disagrees, 1));

  const Guarded out(DType::bf16, device(), {3, 32});
  fill_bytes(out, 0, nullptr);
  run_job(parallel::SpoilIfFailed{3, word, static_cast<std::byte*>(out.data), 64, 3, 64}, device(), nullptr);
  EXPECT_THAT(to_floats(out), ::testing::Each(::testing::IsNan()));
  EXPECT_TRUE(out.guards_intact());
}

}  // namespace
}  // namespace moesaic::test
