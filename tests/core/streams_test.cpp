// Graphs, streams and sizes that only a GPU has.

#if MOESAIC_CUDA

#include <cuda_runtime_api.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <deque>
#include <fstream>

#include "backend/projections.hpp"
#include "base/cuda.hpp"
#include "bench/gpu.hpp"
#include "core/occupy.hpp"
#include "core/reference.hpp"
#include "core/schedules.hpp"
#include "moesaic/block.hpp"

namespace moesaic::test {
namespace {

/// All that one call needs for itself.
struct Call {
  Call(const Experts& layer, const Batch& input)
      : experts(layer),
        batch(input.on(layer.device())),
        dirty(layer.device(), layer.workspace_bytes(batch.ids.shape[0], static_cast<int>(batch.ids.shape[1]))),
        out(batch.x.dtype, layer.device(), {batch.x.shape[0], batch.x.shape[1]}) {}

  void enqueue(Stream stream) const { experts.forward(batch.x, batch.routing(), out, dirty.workspace, {stream}); }

  Experts experts;
  Batch batch;
  DirtyWorkspace dirty;
  Guarded out;
};

using Streams = DeviceTest;
ON_GPU(Streams);

TEST_P(Streams, GraphsSeeNewInputsAndReloadedWeightsW1W3C3G6) {
  for (const Mode& mode : {kBf16, kFp8Static, kNvfp4}) {
    const Layer first({.mode = mode, .biases = true});
    const Layer second({.mode = mode, .biases = true, .seed = 9});
    for (const int tokens : {2, 300}) {
      Experts experts = first.on(device());
      const Call call(experts, Batch::random(first.config, tokens, 2));
      const auto replay = bench::gpu::capture([&] { call.enqueue(bench::gpu::stream()); });
      EXPECT_THAT(to_bytes(call.out), ::testing::Each(0xFF)) << "nothing may run outside the captured stream";
      run(experts, Batch::random(first.config, 900, 4));

      int seed = 10;
      for (const Layer* layer : {&first, &second, &first}) {
        const Batch batch = Batch::random(first.config, tokens, 2, ++seed);
        copy(batch.x, call.batch.x);
        copy(batch.ids, call.batch.ids);
        experts.reload(layer->weights);
        replay();
        replay();
        EXPECT_TRUE(same_bits(call.out, run(layer->on(device()), call.batch))) << mode.name() << ", T=" << tokens;
      }
    }
  }
}

TEST_P(Streams, AGraphOfBlocksFollowsTheTokenCountW1) {
  const Layer layer({.mode = kFp8Block, .experts = 8});
  for (const Mode& shared_mode : {kFp8Block, kBf16}) {
    const Block block{.router = {.top_k = 2},
                      .experts = layer.on(device()),
                      .router_weight = on_device(Random(1).normal(DType::bf16, {8, 160}, 0.1F)),
                      .shared = Layer({.mode = shared_mode, .experts = 1}).on(device())};
    for (const int tokens : {4, 200}) {
      const Buffer x = on_device(Batch::random(layer.config, tokens, 2).x);
      const Buffer count = Buffer::allocate(DType::i32, device(), {1});
      const DirtyWorkspace dirty(device(), block.workspace_bytes(tokens));
      const auto three_layers = [&](const Tensor& y, const Launch& launch) {
        block.forward({.x = x, .tokens = {.count = count}}, y, dirty.workspace, launch);
        for (int i = 0; i < 2; ++i) block.forward({.x = y, .tokens = {.count = count}}, y, dirty.workspace, launch);
      };
      const Guarded replayed(DType::bf16, device(), {tokens, 160});
      const Guarded eager(DType::bf16, device(), {tokens, 160});
      const auto replay = bench::gpu::capture([&] { three_layers(replayed, {bench::gpu::stream()}); });
      for (const int real : {tokens, 1, tokens - 1}) {
        copy(filled(static_cast<float>(real), DType::i32, {1}), count);
        replay();
        three_layers(eager, {.dependent = false});
        EXPECT_TRUE(same_bits(replayed, eager)) << real << " of " << tokens << " tokens";
      }
    }
  }
}

TEST_P(Streams, OneLayerRunsOnTwoAtOnceW4) {
  const Layer layer({.mode = kFp8Block, .experts = 16, .hidden = 512, .intermediate = 256});
  const Experts experts = layer.on(device());
  const std::array streams{new_stream(), new_stream()};
  for (const auto& [few, many] : {std::pair{2, 5}, {3, 900}, {700, 900}}) {
    const std::array<Call, 2> calls{
        {{experts, Batch::random(layer.config, few, 4, 1)}, {experts, Batch::random(layer.config, many, 4, 2)}}};
    synchronize(device());
    for (int i = 0; i < 40; ++i) calls[i % 2].enqueue(streams[i % 2].get());
    for (const OwnedStream& stream : streams) synchronize(device(), stream.get());
    for (const Call& call : calls) EXPECT_TRUE(same_bits(call.out, run(experts, call.batch))) << few << " and " << many;
  }
}

TEST_P(Streams, RunsBesideAKernelThatHoldsMostSmsW4) {
  const Layer layer({.mode = kMxfp4, .experts = 16, .hidden = 512, .intermediate = 256});
  const Experts experts = layer.on(device());
  const std::array streams{new_stream(), new_stream()};
  for (const int tokens : {3, 900}) {
    const Call call(experts, Batch::random(layer.config, tokens, 4));
    const Buffer expected = run(experts, call.batch);
    const auto release = std::static_pointer_cast<int>(allocate_status_word(device()).owner);
    occupy_sms(properties_of(device()).sm_count - 16, std::chrono::seconds(5), streams[0].get(), release.get());
    call.enqueue(streams[1].get());
    synchronize(device(), streams[1].get());
    EXPECT_EQ(cudaStreamQuery(streams[0].get()), cudaErrorNotReady) << "the call waited for the SMs";
    std::atomic_ref<int>{*release}.store(1);
    EXPECT_TRUE(same_bits(call.out, expected)) << tokens << " tokens";
  }
}

struct Footprint {
  std::int64_t host_kib;
  std::size_t free_on_gpu;

  static Footprint now() {
    Footprint result{};
    std::int64_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages >> pages;  // the second is what is resident
    result.host_kib = pages * sysconf(_SC_PAGESIZE) / 1024;
    std::size_t total = 0;
    check_cuda(cudaMemGetInfo(&result.free_on_gpu, &total), "read the free memory");
    return result;
  }
};

/// MOESAIC_SOAK_CALLS sets its length.
TEST_P(Streams, ASoakChangesNoBitAndTakesNoMemoryG5) {
  constexpr int kGraphCalls = 250;
  constexpr std::array kTokens{1, 200, 3, 17, 64};
  constexpr std::int64_t kRows = kGraphCalls / kTokens.size() * (1 + 200 + 3 + 17 + 64);
  struct Lane {
    OwnedStream stream = new_stream();
    std::deque<Call> calls{};
    Buffer expected{};  ///< with the next, every call's output in turn
    Buffer out{};
    std::function<void()> replay{};
  };
  std::array<Lane, 2> lanes;
  for (int index = 0; index < 2; ++index) {
    Lane& lane = lanes[index];
    const Layer layer({.mode = index == 0 ? kFp8Block : kNvfp4, .experts = 8, .hidden = 64, .intermediate = 256});
    const Experts experts = layer.on(device());
    for (const int tokens : kTokens) lane.calls.emplace_back(experts, Batch::random(layer.config, tokens, 2, tokens));
    const auto enqueue = [&](const Tensor& out, Stream stream) {
      for (std::int64_t i = 0, row = 0; i < kGraphCalls; row += kTokens[i++ % kTokens.size()]) {
        const Batch& batch = lane.calls[i % kTokens.size()].batch;
        experts.forward(batch.x, batch.routing(), out.slice(0, row, batch.x.shape[0]), lane.calls[1].dirty.workspace,
                        {stream});
      }
    };
    lane.out = Guarded(DType::bf16, device(), {kRows, 64});
    enqueue(lane.out, nullptr);
    lane.expected = to_host(lane.out);
    lane.replay = bench::gpu::capture([&] { enqueue(lane.out, lane.stream.get()); }, lane.stream.get());
  }

  const OwnedStream neighbour = new_stream();
  const Buffer seen = Buffer::copy_of(lanes[0].expected, Device::cpu());
  const int rounds = ceil_div(count_from_environment("MOESAIC_SOAK_CALLS", 5000), 2 * kGraphCalls);
  Footprint early{};
  for (int round = 0; round < rounds; ++round) {
    if (round == 2) early = Footprint::now();
    if (round % 50 == 0)
      occupy_sms(properties_of(device()).sm_count - 8, std::chrono::milliseconds(20), neighbour.get());
    for (const Lane& lane : lanes) {
      fill_bytes(lane.out, 0xFF, lane.stream.get());
      lane.replay();
    }
    for (const Lane& lane : lanes) {
      copy(lane.out, seen, lane.stream.get());
      ASSERT_EQ(std::memcmp(seen.data, lane.expected.data, seen.bytes()), 0) << "round " << round;
    }
  }
  const Footprint late = Footprint::now();
  EXPECT_LE(late.host_kib, early.host_kib + 1024);
  // Other processes change the GPU's free memory, so a short run among them leaves this out.
  EXPECT_GE(late.free_on_gpu, rounds > 100 ? early.free_on_gpu : 0);
}

/// `times` copies of a matrix, one below the other.
Buffer stacked(const Tensor& matrix, std::int64_t times) {
  Tensor repeated = matrix.unsqueeze(0);
  repeated.shape[0] = times;
  repeated.strides[0] = 0;
  const Buffer copies = Buffer::copy_of(repeated, matrix.device);
  return {Tensor::of(copies.data, copies.dtype, copies.device, {times * matrix.shape[0], matrix.shape[1]}),
          copies.owner};
}

using Large = DeviceTest;
ON_GPU(Large);

TEST_P(Large, RowsPastTwoToThe31G2) {
  constexpr int kPart = 350;
  constexpr int kParts = 107;
  constexpr int kHidden = 7168;
  for (const Mode& mode : {kBf16, kFp8Block}) {
    const Layer layer({.mode = mode, .hidden = kHidden, .intermediate = 32});
    const Experts experts = layer.on(device());
    const Batch part = Batch::random(layer.config, kPart, 8).on(device());
    const Buffer expected = run(experts, part);
    const Batch batch{stacked(part.x, kParts), stacked(part.ids, kParts), stacked(part.gates, kParts)};
    const DirtyWorkspace dirty(device(), experts.workspace_bytes(kPart * kParts, 8));
    const auto check = [&](const Tensor& out) {
      for (const int i : {0, 46, 93, kParts - 1}) {
        EXPECT_TRUE(same_bits(out.slice(0, i * kPart, kPart), expected)) << mode.name() << ", part " << i;
      }
    };

    // Rows far apart take the output past 2^31 elements too.
    const Guarded wide(DType::bf16, device(), {kPart * kParts, 9 * kHidden});
    const Tensor out = wide.slice(1, 0, kHidden);
    copy(batch.x, out);
    experts.forward(out, batch.routing(), out, dirty.workspace);
    check(out);

    const Guarded rows(DType::bf16, device(), {experts.spec().unreduced_rows(kPart * kParts, 8), kHidden});
    const Guarded gates(DType::fp32, device(), {kPart * kParts, 8});
    const Guarded index(DType::i32, device(), {kPart * kParts, 8});
    experts.unreduced(batch.x, batch.routing(), {rows, gates, index}, dirty.workspace);
    finalize({rows, gates, index}, batch.x);
    check(batch.x);
    EXPECT_TRUE(rows.guards_intact());
  }
}

TEST_P(Large, WideExpertsWithManyRowsReadAPermutedCopyG3T1) {
  for (const Mode& mode : {kBf16, kFp8Block, kFp8Static, kMxfp4, Mode{Format::mxfp4, Math::fp8, 32, DType::e8m0}}) {
    const Layer layer({.mode = mode, .experts = 3, .hidden = 160, .intermediate = 2080});
    const Experts experts = layer.on(device());
    Batch batch = Batch::random(layer.config, 411, 2);
    static_cast<int*>(batch.ids.data)[5] = -1;
    const Buffer gathered = run(experts, batch, {.schedule = Schedule{128, 16, 1, 32, 1}});
    EXPECT_TRUE(matches(gathered.slice(0, 0, 4), reference(layer, batch.rows(0, 4)), layer.config));
    for (const Schedule& schedule : schedules_for(experts, 2)) {
      EXPECT_TRUE(same_bits(run(experts, batch, {.schedule = schedule}), gathered)) << mode.name();
    }
  }
}

TEST_P(Large, WeightsPastTwoToThe32G2) {
  const Layer layer({.experts = 3, .hidden = 2048, .intermediate = 512});
  const Experts small = layer.on(device());
  ExpertsSpec spec = small.spec();
  spec.experts = 1024;
  Experts large(spec, Guarded(DType::u8, device(), {1024, small.storage().shape[1]}));
  large.set_activation({});
  const std::array slots{0, 700, 1023};
  large.reload(layer.weights, slots);
  for (const int tokens : {2, 300}) {
    Batch batch = Batch::random(layer.config, tokens, 2);
    const Buffer expected = run(small, batch);
    for (int& id : std::span(static_cast<int*>(batch.ids.data), batch.ids.count())) id = slots[id];
    EXPECT_TRUE(same_bits(run(large, batch), expected)) << tokens << " tokens";
  }
}

TEST_P(Large, TwoGpusEachRunTheirOwnTensorsWhileTheOtherIsCurrentA6) {
  if (gpu_count() < 2 || !properties_of(Device::cuda(0)).is_hopper() || !properties_of(Device::cuda(1)).is_hopper())
    GTEST_SKIP() << "no second Hopper GPU";
  const Layer layer({.mode = kFp8Block});
  for (const int tokens : {3, 2000}) {
    const Batch batch = Batch::random(layer.config, tokens, 2);
    for (const int index : {0, 1}) {
      const DeviceGuard other(Device::cuda(1 - index));
      EXPECT_TRUE(matches(run(layer.on(Device::cuda(index)), batch), reference(layer, batch), layer.config));
      int current = -1;
      check_cuda(cudaGetDevice(&current), "ask for the current GPU");
      EXPECT_EQ(current, 1 - index);
    }
  }
}

TEST_P(Large, TooLittleGpuMemoryIsNamedAndLosesNothing) {
  const Layer layer({.mode = kFp8Block});
  const Experts experts = layer.on(device());
  const Batch batch = Batch::random(layer.config, 5, 2);
  const Buffer before = run(experts, batch);
  EXPECT_THAT([&] { Buffer::allocate(DType::u8, device(), {std::int64_t{1} << 42}); },
              ::testing::ThrowsMessage<Error>(::testing::HasSubstr("4398046511104 bytes of GPU memory")));
  EXPECT_TRUE(same_bits(run(layer.on(device()), batch), before));
}

TEST_P(Large, ManySmallExpertsCalledOftenG5) {
  constexpr int kExperts = 256;
  Layer layer({.mode = kFp8Block, .experts = 1, .hidden = 4096, .intermediate = 256});
  OwnedWeights weights = layer.weights_on(device());
  layer.config.experts = kExperts;
  // The experts share their codes, and differ in every scale.
  Random random(5);
  for_each_projection(weights, [&](Projection, Weights& projection) {
    projection.data.shape[0] = kExperts;
    projection.data.strides[0] = 0;
    const Shape shape{kExperts, projection.scale->shape[1], projection.scale->shape[2]};
    projection.scale = weights.buffers.emplace_back(on_device(random.uniform(DType::fp32, shape, 5e-5F, 3e-4F)));
  });
  layer.weights = weights;

  const Call call(Experts(weights), Batch::random(layer.config, 8192, 6));
  call.enqueue(nullptr);
  const Buffer first = to_host(call.out);
  EXPECT_TRUE(matches(first.slice(0, 8189, 3), reference(layer, call.batch.rows(8189, 3)), layer.config));
  for (int i = 1; i <= 1000; ++i) {
    call.enqueue(nullptr);
    const Tensor some = call.out.slice(0, i % 64, 128, 64);  // other rows at each call
    ASSERT_TRUE(same_bits(some, first.slice(0, i % 64, 128, 64))) << "call " << i;
  }
}

}  // namespace
}  // namespace moesaic::test

#endif
