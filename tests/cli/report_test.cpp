#include <gmock/gmock.h>

#include <cmath>

#include "bench_report.hpp"

namespace moesaic::cli {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

/// Ceilings of one byte a microsecond make a cell's bytes its floor. The CPU stands for a GPU that is not the peers'.
Report empty_report() { return {Device::cpu(), bench::Ceilings{1, 1, 1}, 64}; }

Cell cell_of(double us, double floor_us) {
  return {.model = "m",
          .spec = {},
          .tokens = 8,
          .measurement = {.us = us, .work = {.bytes = floor_us}, .worst_row_error = 0.004},
          .peer = Peer{.model = "m", .floor_us = 30, .name = "p", .us = 80, .target_us = 40}};
}

TEST(BenchReport, AnotherGpusLeadKeepsTheDistanceFromTheFloor) {
  Report report = empty_report();
  report.cells = {cell_of(30, 20), cell_of(150, 20)};
  EXPECT_THAT(line(report, report.cells[0]), HasSubstr("30.0  0.0040     20.0   67%    10.0  2.00\n"));
  EXPECT_EQ(summary(report),
            "2 cells: 1.000x the best peers (target 2.00x); 1 on target, 1 behind a peer, 0 wrong (estimated: not the "
            "peers' GPU)\n");
  EXPECT_THAT(to_json(report), AllOf(HasSubstr(R"("lead": 0.5)"), HasSubstr(R"("estimated": true)")));
}

TEST(BenchReport, AnErrorPastTheLimitOrNaNIsWrong) {
  Cell cell = cell_of(30, 20);
  EXPECT_THAT(line(empty_report(), cell), Not(HasSubstr("WRONG")));
  for (const double error : {0.011, double{NAN}}) {
    cell.measurement.worst_row_error = error;
    EXPECT_THAT(line(empty_report(), cell), HasSubstr("WRONG"));
  }
}

TEST(BenchReport, ShowsBlockTuningAndCandidates) {
  Report report = empty_report();
  Cell& cell = report.cells.emplace_back(cell_of(30, 20));
  cell.measurement.experts_alone = {22, {.bytes = 15}};
  cell.measurement.schedule = {128, 24, 2, 96, 1};
  cell.measurement.default_us = 33;
  cell.candidates = {{{1, 1, 1, 1, 1}, 33}, {{2, 2, 2, 2, 2}, 30, false}};
  EXPECT_THAT(line(report, cell),
              HasSubstr("128,24,2,96,1  tuned; default 33.0  experts alone 22.0, the rest +3.0 above its floor  WRONG\n"
                        "    default/best 1.100: 2,2,2,2,2=30.0(DIFFERS) *1,1,1,1,1=33.0\n"));
  EXPECT_THAT(summary(report), HasSubstr("The default takes 1.100x"));
}

TEST(BenchReport, SaysWhyFloorsLackGemmRates) {
  Report report = empty_report();
  report.ceilings = {.bytes = 3.1e6, .problem = "no library"};
  EXPECT_THAT(heading(report), HasSubstr("reads 3.100 TB/s. FLOORS COUNT BYTES ALONE: no library"));
}

TEST(Yardstick, WordsChooseCells) {
  EXPECT_EQ(choose_cells({}).size(), 72U);
  EXPECT_EQ(choose_cells({"bf16", "fp8_block"}).size(), 42U);
  EXPECT_EQ(choose_cells({"1", "8", "64"}).size(), 36U);
  const std::vector<Peer> two = choose_cells({"qwen3-30b", "bf16", "nvfp4", "1"});
  ASSERT_EQ(two.size(), 2U);
  EXPECT_EQ(two[1].format, Format::nvfp4);
  EXPECT_EQ(two[1].name, "marlin");
}

TEST(Yardstick, PresetsReadTheBytesOfThePeersFloors) {
  for (const Peer& cell : choose_cells({"1"})) {
    const bench::Model model = bench::find_model(cell.model);
    double bytes_per_weight = cell.format == Format::bf16 ? 2 : 1;
    if (cell.format == Format::mxfp4) bytes_per_weight = 0.5 + 1.0 / 32;
    if (cell.format == Format::nvfp4) bytes_per_weight = 0.5 + 1.0 / 16;
    const double bytes = 3.0 * model.router.top_k * model.hidden * model.intermediate * bytes_per_weight;
    EXPECT_NEAR(bytes / cell.floor_us, 3.14e6, 0.08e6) << cell.model;
  }
}

}  // namespace
}  // namespace moesaic::cli
