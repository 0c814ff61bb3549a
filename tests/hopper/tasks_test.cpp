#include <gtest/gtest.h>

#include <map>
#include <random>
#include <set>
#include <tuple>
#include <vector>

#include "hopper/arrangement.hpp"
#include "hopper/planning.hpp"

namespace moesaic::hopper {
namespace {

ExpertsSpec spec_of(int experts, int hidden, int intermediate, Format format, Math math, int group = 0) {
  ExpertsSpec spec{experts, hidden, intermediate, format, math, group};
  if (format == Format::nvfp4) spec.scale_dtype = DType::e4m3;
  return spec;
}

std::vector<ExpertsSpec> specs() {
  return {spec_of(128, 2048, 768, Format::bf16, Math::bf16),
          spec_of(256, 7168, 256, Format::fp8_block, Math::fp8, 128),
          spec_of(256, 7168, 256, Format::nvfp4, Math::bf16, 16),
          spec_of(128, 2880, 2880, Format::mxfp4, Math::fp8, 32),
          spec_of(1024, 96, 32, Format::int4, Math::bf16, 32),
          spec_of(3, 65536, 704, Format::mxfp8, Math::bf16, 32)};
}

/// Walks the list in order, and checks that all work is there once, each piece after all that it waits for.
void expect_complete_and_ordered(const TaskList& list, int tiles) {
  std::set<std::tuple<TaskKind, int, int>> covered;
  std::map<std::pair<TaskKind, int>, int> finished;
  for (int index = 0; index < list.size(tiles); ++index) {
    const TaskRange task = list.at(index, tiles);
    ASSERT_LT(task.begin, task.end);
    if (task.kind == TaskKind::second_gemm) {
      ASSERT_EQ((finished[{TaskKind::first_gemm, task.tile}]), list.first_tasks);
      ASSERT_TRUE((task.slab < 2 || finished[{TaskKind::combine, task.slab - 2}] == list.combine_tasks));
      ASSERT_EQ((task.end - 1) / list.slab_row_tiles, task.slab);
    } else if (task.kind == TaskKind::combine) {
      ASSERT_EQ((finished[{TaskKind::second_gemm, task.slab}]), tiles * list.tasks_per_tile(task.slab));
    }
    ++finished[{task.kind, task.kind == TaskKind::first_gemm ? task.tile : task.slab}];
    for (int part = task.begin; part < task.end; ++part) {
      ASSERT_TRUE(covered.insert({task.kind, task.kind == TaskKind::combine ? task.slab : task.tile, part}).second);
    }
  }
  EXPECT_EQ(covered.size(), tiles * (list.first_row_tiles + list.second_row_tiles) + list.slabs * list.combine_items);
  EXPECT_EQ(list.at(list.size(tiles), tiles).kind, TaskKind::stop);
}

TEST(TaskList, HoldsAllWorkOnceAndInDependencyOrder) {
  std::mt19937 random(1);
  const auto draw = [&](int least, int most) { return std::uniform_int_distribution(least, most)(random); };
  for (int trial = 0; trial < 300 && !HasFailure(); ++trial) {
    TaskList list{};
    list.first_row_tiles = draw(1, 9);
    list.first_span = draw(1, 3);
    list.second_row_tiles = draw(1, 12);
    list.second_span = draw(1, 3);
    list.slab_row_tiles = draw(1, list.second_row_tiles);
    list.slabs = ceil_div(list.second_row_tiles, list.slab_row_tiles);
    list.combine_items = draw(0, 60);
    list.combine_span = draw(1, 8);
    list.combine_lag = draw(1, 20);
    list.complete();
    expect_complete_and_ordered(list, draw(0, 30));
  }
}

TEST(TileCut, CoversEveryRowWithAlignedTilesThatFit) {
  for (const TileCut cut : {TileCut{8, 8}, TileCut{32, 8}, TileCut{48, 16}, TileCut{192, 16}}) {
    for (int rows = 1; rows < 1000; ++rows) {
      int done = 0;
      for (int left = cut.count(rows); left > 0; --left) {
        const int width = cut.next(rows - done, left);
        ASSERT_TRUE(width > 0 && width <= cut.width && done % limits::kRowAlignment == 0) << rows;
        done += width;
      }
      ASSERT_EQ(done, rows);
    }
  }
}

TEST(Arrangement, FitsTheWorkspaceAndSharedMemoryOfEveryCandidate) {
  for (const ExpertsSpec& spec : specs()) {
    const SlotLayout layout = SlotLayout::of(spec);
    for (const int top_k : {1, 8, 31}) {
      std::size_t previous = 0;
      for (const int tokens : {1, 3, 32, 128, 1000, 4096, limits::chunk_tokens(top_k)}) {
        const std::size_t available = scratch_bytes(spec, tokens, top_k);
        EXPECT_GE(available, std::exchange(previous, available));
        for (const Schedule& schedule : candidate_schedules({spec, tokens, top_k})) {
          ASSERT_TRUE(is_supported(schedule, spec));
          for (const int extra : {0, 1}) {
            const CallShape shape{tokens, top_k + extra, spec.experts + extra, extra != 0, false};
            const Arrangement plan = arrange(spec, layout, shape, schedule, Gpu{}.sm_count * schedule.blocks_per_sm);
            ASSERT_LE(plan.scratch.bytes, available) << spec.hidden << " " << tokens;
            ASSERT_GE(plan.shared.stages, 2);
            ASSERT_LE(plan.tasks.slabs, kMaxSlabs);
            ASSERT_GE(plan.shared.stages * plan.shared.stage_bytes, kSortBytes);
            ASSERT_LE(plan.shared.entries + (plan.local_sort ? 4 * shape.pairs() : 0), plan.shared.bytes);
          }
        }
      }
    }
  }
}

TEST(Arrangement, GivesBlocksDistinctHeadStartsWithinTheFirstGemm) {
  for (const ExpertsSpec& spec : specs()) {
    const SlotLayout layout = SlotLayout::of(spec);
    const MatrixLayout& matrix = layout.gemms[kFirstGemm];
    for (const int tokens : {1, 2, 40, 512}) {
      const Arrangement plan = arrange(spec, layout, {tokens, 2, spec.experts}, {128, 8, 1, 32, 1}, 132);
      std::map<int, std::map<std::int64_t, int>> fetched;
      for (int block = 0; block < plan.blocks; ++block) {
        const auto [pair, offset, bytes] = plan.head_start.of(block);
        ASSERT_TRUE(pair >= 0 && pair < 2 * tokens);
        ASSERT_TRUE(bytes <= 0 || fetched[pair].emplace(offset, bytes).second);
      }
      ASSERT_FALSE(fetched.empty());
      for (const auto& [pair, runs] : fetched) {
        std::int64_t end = 0;
        for (const auto& [offset, bytes] : runs) {
          ASSERT_TRUE(offset >= end && offset % 16 == 0 && bytes % 16 == 0) << offset << " + " << bytes;
          end = offset + bytes;
        }
        ASSERT_LE(end, std::int64_t{matrix.panels} * matrix.blocks * layout.block_bytes);
      }
    }
  }
}

TEST(Arrangement, KeepsDeepSeekV3OverEightRanksUnder512MiB) {
  for (const ExpertsSpec& spec : {specs()[1], specs()[2]}) {
    for (int top_k = 1; top_k <= limits::kMaxTopK; ++top_k) {
      EXPECT_LT(spec.workspace_bytes(Device::Kind::cuda, 1'000'000, top_k), std::size_t{512} << 20) << top_k;
    }
  }
}

}  // namespace
}  // namespace moesaic::hopper
