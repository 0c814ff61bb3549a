#include <nlohmann/json.hpp>

#include "bench_report.hpp"
#include "moesaic/tuning.hpp"

namespace moesaic::cli {
namespace {

using Json = nlohmann::ordered_json;

Json cell_json(const Report& report, const Cell& cell) {
  const bench::Measurement& measured = cell.measurement;
  Json json = {{"model", cell.model},
               {"format", name_of(cell.spec.format)},
               {"math", name_of(cell.spec.math)},
               {"experts", cell.spec.experts},
               {"top_k", cell.top_k},
               {"hidden", cell.spec.hidden},
               {"intermediate", cell.spec.intermediate},
               {"tokens", cell.tokens},
               {"us", measured.us},
               {"bytes", measured.work.bytes},
               {"operations", measured.work.operations},
               {"worst_row_error", measured.worst_row_error},
               {"checked_rows", measured.checked_rows},
               {"wrong", cell.is_wrong()}};
  if (report.ceilings) json["floor_us"] = report.floor_us(cell);
  if (measured.schedule) json["schedule"] = tuning::describe(*measured.schedule);
  if (measured.default_us) json["default_us"] = *measured.default_us;
  if (measured.experts_alone) json["experts_alone_us"] = measured.experts_alone->us;
  if (measured.experts_alone && report.ceilings) json["block_overhead_us"] = report.block_overhead_us(cell);
  if (cell.host_us) json["host_us"] = *cell.host_us;
  if (cell.packed_bytes_per_us) json["packed_bytes_per_us"] = *cell.packed_bytes_per_us;
  if (cell.peer) {
    json["peer"] = {{"name", cell.peer->name},
                    {"us", cell.peer->us},
                    {"target_us", cell.peer->target_us},
                    {"lead", report.standing(cell).lead},
                    {"estimated", !report.is_on_peers_gpu()}};
  }
  for (const bench::Timing& timing : cell.candidates) {
    json["candidates"].push_back(
        {{"schedule", tuning::describe(timing.schedule)}, {"us", timing.us}, {"same_output", timing.same_output}});
  }
  return json;
}

}  // namespace

std::string to_json(const Report& report) {
  Json json = {{"version", MOESAIC_VERSION}, {"hardware", bench::hardware_name(report.device)}};
  if (report.ceilings) {
    json["ceilings_per_us"] = {{"bytes", report.ceilings->bytes},
                               {"bf16_operations", report.ceilings->bf16_operations},
                               {"fp8_operations", report.ceilings->fp8_operations}};
  }
  json["cells"] = Json::array();
  for (const Cell& cell : report.cells) json["cells"].push_back(cell_json(report, cell));
  return json.dump(1, ' ', true, Json::error_handler_t::replace) + '\n';  // a path need not be UTF-8
}

}  // namespace moesaic::cli
