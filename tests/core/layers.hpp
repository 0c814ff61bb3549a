#pragma once

#include <functional>
#include <string>
#include <vector>

#include "moesaic/experts.hpp"
#include "support/device_test.hpp"
#include "support/tensors.hpp"

/// Random layers and batches, and ways to run them.
namespace moesaic::test {

/// A way to store weights and to compute with them.
struct Mode {
  Format format = Format::bf16;
  Math math = Math::bf16;
  int group = 0;
  DType scale_dtype = DType::fp32;
  bool zero_points = false;
  bool static_scales = false;

  [[nodiscard]] std::string name() const;
  /// Whether activations are rounded to FP8, and not only saturated.
  [[nodiscard]] bool rounds_to_fp8() const {
    return math == Math::fp8 && format != Format::int4 && format != Format::nvfp4;
  }
};

inline constexpr Mode kBf16{};
inline constexpr Mode kFp8Block{Format::fp8_block, Math::fp8, 128};
inline constexpr Mode kFp8Static{.format = Format::fp8_tensor, .math = Math::fp8, .static_scales = true};
inline constexpr Mode kMxfp4{Format::mxfp4, Math::bf16, 32, DType::e8m0};
inline constexpr Mode kNvfp4{Format::nvfp4, Math::bf16, 16, DType::e4m3};
inline constexpr Mode kInt4{Format::int4, Math::bf16, 32, DType::bf16, true};

/// Every format with every math, and each of the other options at least once.
std::vector<Mode> all_modes();

struct Config {
  Mode mode{};
  int experts = 4;
  int hidden = 160;
  int intermediate = 96;
  bool gated = true;
  bool biases = false;
  ExpertsOptions options{};
  int seed = 1;

  [[nodiscard]] std::string text() const;
};

/// Weights on the host, scaled so that every projection keeps values near 1. No two scales are alike.
struct Layer {
  explicit Layer(const Config& wanted);

  /// Keeps the buffer alive, and returns its view.
  Tensor keep(const Buffer& buffer);
  [[nodiscard]] OwnedWeights weights_on(Device device) const;
  [[nodiscard]] Experts on(Device device) const;

  Config config;
  OwnedWeights weights;
};

/// On the host, unless `on` made it.
struct Batch {
  Buffer x;
  Buffer ids;
  Buffer gates;

  /// Ids are drawn independently, so a token may name an expert twice.
  static Batch random(const Config& config, int tokens, int top_k, int seed = 2);

  [[nodiscard]] Batch rows(std::int64_t first, std::int64_t count) const;
  [[nodiscard]] Batch on(Device device) const;
  [[nodiscard]] Routing routing() const { return {ids, gates}; }
};

/// A workspace of exactly `bytes` whose scratch starts as NaN. Its guard bytes are checked when it goes.
struct DirtyWorkspace {
  DirtyWorkspace(Device device, std::size_t bytes);
  ~DirtyWorkspace();
  DirtyWorkspace(const DirtyWorkspace&) = delete;
  DirtyWorkspace& operator=(const DirtyWorkspace&) = delete;

  Guarded memory;
  Workspace workspace;
};

/// Runs with a dirty workspace and a guarded output, which comes back on the host.
Buffer run(const Experts& experts, const Input& x, const Routing& routing, DType out_dtype, const Launch& launch = {});
Buffer run(const Experts& experts, const Batch& batch, const Launch& launch = {});
/// The same through `unreduced` and `finalize`.
Buffer run_unreduced(const Experts& experts, const Batch& batch, const Launch& launch = {});

/// How long a test goes on that can go on for any time.
int count_from_environment(const char* variable, int usual);

/// Defines the tests suite.name/cpu and suite.name/cuda.
void register_on_both_devices(const char* suite, const std::string& name, const char* file, int line,
                              const std::function<void(Device)>& body);
bool register_for_each_mode(const char* name, const char* file, int line, void (*body)(const Mode&, Device));

}  // namespace moesaic::test

/// Defines the tests EachMode.Name/<mode>/<device>. The body sees `mode` and `device`.
#define TEST_EACH_MODE(Name)                                                                     \
  void Name(const ::moesaic::test::Mode& mode, ::moesaic::Device device);                        \
  const bool k##Name = ::moesaic::test::register_for_each_mode(#Name, __FILE__, __LINE__, Name); \
  void Name(const ::moesaic::test::Mode& mode, ::moesaic::Device device)
