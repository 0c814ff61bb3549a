#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "moesaic/block.hpp"

/// Times layers of random weights. bench/README.md gives the method.
namespace moesaic::bench {

/// The shape of an MoE block, or of one GPU's share of it.
struct Model {
  std::string name;
  int experts = 0;  ///< that the router chooses among
  int hidden = 0;
  int intermediate = 0;
  Router router{};  ///< without its tensors
  bool selection_bias = false;
  Format format = Format::bf16;
  std::optional<Math> math{};        ///< the format's default if absent
  int group = 0;                     ///< inputs that share an int4 or nvfp4 scale; 0 for the usual number
  bool power_of_two_scales = false;  ///< fp8_block with E8M0 scales
  Activation activation{};
  bool gated = true;
  bool biases = false;
  bool gates_on_input = false;
  int shared_intermediate = 0;  ///< 0 if there is no shared expert
  bool shared_gate = false;
  int expert_ranks = 1;  ///< GPUs that the experts are split over; this one holds the first share

  [[nodiscard]] int local_experts() const { return experts / expert_ranks; }
};

/// Shapes of real models. As in the peers' figures, gpt-oss comes without its biases and clamp; `Variant` adds them.
std::span<const Model> presets();
/// A preset by name, else the last MoE block of a config.json or a checkpoint.
Model find_model(const std::string& name);

/// What may be changed in a model.
struct Variant {
  std::optional<Format> format{};
  std::optional<Math> math{};
  int tp = 1;           ///< ranks that split each expert's width, which is padded to whole scale blocks
  int ep = 1;           ///< ranks that split the experts, so that most ids are not local
  bool biases = false;  ///< adds them to both GEMMs
  bool clamp = false;   ///< uses gpt-oss's clamped SwiGLU
};

Model vary(Model model, const Variant& variant);

enum class Pattern : std::uint8_t {
  skewed,      ///< some experts are mildly more popular than others
  one_expert,  ///< every choice of every token names the same expert
  hot_tenth,   ///< a tenth of the experts take half of the rows
};

enum class Scope : std::uint8_t {
  experts,    ///< from x, ids and gates to the output
  unreduced,  ///< the same without the weighted sum
  block,      ///< from x alone: router GEMM, top-k, experts and shared expert
};

/// One kind of call.
struct Case {
  int tokens = 1;
  Scope scope = Scope::experts;
  Pattern pattern = Pattern::skewed;   ///< a block has its own routing, and takes no other
  std::optional<InputFormat> input{};  ///< 16-bit if absent
  Launch launch{};                     ///< its stream is not used
};

/// The best that a GPU does, per microsecond.
struct Ceilings {
  double bytes = 0;
  double bf16_operations = 0;  ///< 0 if not known, and then floors count bytes alone
  double fp8_operations = 0;
  std::string problem{};  ///< why the GEMM rates are not known
};

/// Takes about a second. GEMM rates are those of cuBLASLt, which is looked for only now.
Ceilings measure_ceilings(Device gpu);

/// What a call cannot avoid.
struct Work {
  double bytes = 0;
  double operations = 0;

  [[nodiscard]] double floor_us(const Ceilings& ceilings, Math math) const;
};

struct Measurement {
  double us = 0;
  Work work{};
  /// The largest relative L2 distance from float32 among the checked rows. NaN if any row at all is not finite.
  double worst_row_error = 0;
  int checked_rows = 0;
  std::optional<Schedule> schedule{};  ///< the one that ran, on a GPU
  std::optional<double> default_us{};  ///< if that one was saved by `tune`: the time without it

  /// For a block: its routed experts alone, on the same routing.
  struct Part {
    double us = 0;
    Work work{};
  };
  std::optional<Part> experts_alone{};
};

/// The largest relative L2 distance of a row of `got` from that of `wanted`. NaN if either holds one.
double worst_row_error(std::span<const float> got, std::span<const float> wanted, std::size_t row_length);
/// The largest error that still counts as right.
double error_limit(Math math);

struct Timing {
  Schedule schedule;
  double us = 0;
  bool same_output = true;  ///< as the default schedule gave
};

/// Two layers of random weights, which calls alternate between so that no cache holds them.
class Layers {
 public:
  static constexpr int kCheckedRows = 64;

  Layers(const Model& model, Device device);

  [[nodiscard]] const ExpertsSpec& spec() const;
  /// Checks `checked_rows` rows, spread evenly, from one more replay on new input.
  [[nodiscard]] Measurement measure(const Case& call, int checked_rows = kCheckedRows) const;
  /// Every schedule worth trying, the default first. Needs a GPU.
  [[nodiscard]] std::vector<Timing> time_candidates(const Case& call) const;
  /// How long one eager call keeps the host busy.
  [[nodiscard]] double host_us(const Case& call) const;
  /// Bytes of plain weights that `Experts::reload` packs.
  [[nodiscard]] double packed_bytes_per_us() const;

 private:
  struct Contents;
  std::shared_ptr<Contents> contents_;
};

/// "NVIDIA H100 80GB HBM3", or "CPU".
std::string hardware_name(Device device);

}  // namespace moesaic::bench
