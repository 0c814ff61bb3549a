#pragma once

#include <algorithm>

#include "core/reference.hpp"
#include "moesaic/parallel.hpp"

namespace moesaic::test {

inline constexpr int kModelExperts = 10;
inline constexpr int kModelHidden = 288;
inline constexpr int kModelTopK = 3;

struct ModelOptions {
  std::vector<int> favourites{};  ///< every token chooses these, as far as they go
  bool like_shared = false;       ///< the shared expert is of the others' kind, and so runs among them
  bool gates_on_input = false;
  bool shared_gate = true;
};

/// A whole block with a gated shared expert, and any rank's share of it.
class SplitModel {
 public:
  SplitModel(const Mode& mode, Device device, const ModelOptions& options = {})
      : layer_({.mode = mode,
                .experts = kModelExperts,
                .hidden = kModelHidden,
                .intermediate = 160,
                .biases = true,
                .options = {.gates_on_input = options.gates_on_input}}),
        whole_{{.top_k = kModelTopK, .renormalize = true}, layer_.on(device)} {
    Random random(4);
    std::vector<float> bias(kModelExperts);
    for (const int expert : options.favourites) bias[expert] = 2;
    whole_.router.bias = Buffer::copy_of(from_floats(bias, DType::fp32, {kModelExperts}), device);
    whole_.router_weight = Buffer::copy_of(random.normal(DType::bf16, {kModelExperts, kModelHidden}, 0.1F), device);
    Config shared = options.like_shared ? layer_.config : Config{.hidden = kModelHidden};
    shared.experts = 1;
    shared.seed = 7;
    whole_.shared = Layer(shared).on(device);
    if (!options.shared_gate) return;
    whole_.shared_gate = Buffer::copy_of(random.normal(DType::bf16, {1, kModelHidden}, 0.1F), device);
  }

  [[nodiscard]] Block share(const Share& share) const {
    Block block = whole_;
    const Experts cut(shard(layer_.weights_on(device()), share.part), layer_.config.options);
    ExpertsSpec spec = cut.spec();
    spec.experts = static_cast<int>(share.experts.size());
    block.experts = Experts(spec, layer_.config.options.activation, device());
    for (int slot = 0; slot < spec.experts; ++slot) {
      copy(cut.storage().select(0, share.experts[slot]), block.experts.storage().select(0, slot));
    }
    return block;
  }

  [[nodiscard]] ParallelBlock on(const Parallel& parallel) const {
    return parallel.adopt(share(parallel.share(kModelExperts)));
  }
  [[nodiscard]] Device device() const { return whole_.experts.device(); }

  [[nodiscard]] Buffer tokens(std::int64_t count, int seed) const {
    return Buffer::copy_of(Random(seed).normal(DType::bf16, {count, kModelHidden}), device());
  }

  /// What one GPU gives.
  [[nodiscard]] Buffer alone(const BlockInput& input) const {
    Buffer out = Buffer::allocate(DType::bf16, device(), input.x.value().sizes());
    whole_.forward(input, out, Workspace(device(), whole_.workspace_bytes(out.shape[0])));
    return out;
  }

  [[nodiscard]] ::testing::AssertionResult gives(const BlockInput& input, const Tensor& out) const {
    const std::vector<double> errors = row_errors(values_of(out), values_of(alone(input)), kModelHidden);
    // FP8 rounds h in other groups once its width is cut.
    const double limit = layer_.config.mode.rounds_to_fp8() ? 0.06 : 0.01;
    const double worst = errors.empty() ? 0 : std::ranges::max(errors);
    return worst <= limit ? ::testing::AssertionSuccess()
                          : ::testing::AssertionFailure() << "a row's error is " << worst;
  }

  [[nodiscard]] ::testing::AssertionResult matches(const ParallelBlock& block, const Tensor& x,
                                                   const ParallelCall& call = {}) const {
    const Guarded out(DType::bf16, device(), {x.shape[0], kModelHidden});
    block.forward({.x = x}, out, call);
    return out.guards_intact() ? gives({.x = x}, out) : out.guards_intact();
  }

 private:
  Layer layer_;
  Block whole_;
};

}  // namespace moesaic::test
