#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <variant>

#include "moesaic/activation.hpp"
#include "moesaic/launch.hpp"
#include "moesaic/tensor.hpp"
#include "moesaic/weights.hpp"
#include "moesaic/workspace.hpp"

namespace moesaic {

struct ExpertsOptions {
  Activation activation{};
  std::optional<Math> math{};  ///< the format's default if absent
  bool gates_on_input = false;
  int first_expert = 0;
  std::optional<int> total_experts{};
};

/// All that a call needs to know of a layer besides its packed bytes. Plain values, so layers can be compared.
struct ExpertsSpec {
  int experts = 0;  ///< slots held here
  int hidden = 0;
  int intermediate = 0;
  Format format = Format::bf16;
  Math math = Math::bf16;
  int group = 0;                    ///< inputs that share a scale; 0 where a whole row does
  DType scale_dtype = DType::fp32;  ///< e8m0 for the MX formats, whether they came as that or as uint8
  bool zero_points = false;
  bool biases = false;  ///< on any projection; the others count as zero
  bool gated = true;
  ActivationKind activation = ActivationKind::silu;
  bool gates_on_input = false;
  int first_expert = 0;
  int total_experts = 0;       ///< 0 if not given
  bool static_scales = false;  ///< FP8 math with the weights' `input_scale`; else the scales are dynamic

  /// Checks types and shapes, and reads no tensor's contents.
  static ExpertsSpec of(const ExpertWeights& weights, const ExpertsOptions& options);
  /// Throws unless this describes a layer that can run. `of` and the constructors do this too.
  void check() const;
  /// Whether x and h are rounded to FP8. int4 and nvfp4 keep them in BF16 even under FP8 math, which is more exact.
  [[nodiscard]] bool rounds_to_fp8() const {
    return math == Math::fp8 && format != Format::int4 && format != Format::nvfp4;
  }
  /// Whether their dynamic scales are then powers of two, as the weights' are.
  [[nodiscard]] bool has_power_of_two_scales() const {
    return format == Format::fp8_block && scale_dtype == DType::e8m0;
  }
  /// Bytes of packed storage for one expert on this kind of device.
  [[nodiscard]] std::size_t slot_bytes(Device::Kind device) const;
  /// Enough for any call of up to `max_tokens` tokens.
  [[nodiscard]] std::size_t workspace_bytes(Device::Kind device, std::int64_t max_tokens, int top_k) const;
  /// Rows of unreduced output, whatever the routing.
  [[nodiscard]] std::int64_t unreduced_rows(std::int64_t tokens, int top_k) const;

  bool operator==(const ExpertsSpec&) const = default;
};

/// 16-bit [T, H], or quantised.
using Input = std::variant<Tensor, Quantized>;

/// Which experts each token goes to.
struct Routing {
  Tensor ids;                     ///< int32 or int64 [T, k]; an id that is not held here adds nothing
  std::optional<Tensor> gates{};  ///< float32 or 16-bit [T, k]; 1 if absent
  /// Each int32 id holds the expert in its high half and a BF16 gate in its low half.
  bool packed = false;
  /// int32 [all experts]: each id's slot here, or -1. Stands in for `first_expert`.
  std::optional<Tensor> expert_map{};
};

/// The experts' outputs before the weighted sum: y[t] = Σ_j gates[t, j] · rows[index[t, j]], skipping index -1.
struct Unreduced {
  Tensor rows;   ///< 16-bit [unreduced_rows(T, k), H]
  Tensor gates;  ///< float32 [T, k]
  Tensor index;  ///< int32 [T, k]
};

/// For x that is [experts, capacity, H], as DeepEP's low-latency dispatch leaves it.
struct Batches {
  Tensor counts;  ///< int32 [experts], on the device: how many of each one's rows are real
  /// For an expert, on average; the capacity if absent. It changes the time, and never the output's bits.
  std::optional<std::int64_t> expected_rows{};
};

/// What a call found wrong while it ran, since a replayed graph cannot throw.
struct Status {
  bool bad_ids = false;
};

/// A status word for layers on `device`.
Buffer allocate_status_word(Device device);

/// The experts of one layer, packed for one device. Copies share the packed storage.
class Experts {
 public:
  /// Packs into memory of its own, on the weights' device. The weights are not retained.
  explicit Experts(const ExpertWeights& weights, const ExpertsOptions& options = {}, Stream stream = nullptr);
  /// The same with every weight zero, for `reload` to fill.
  Experts(const ExpertsSpec& spec, const Activation& activation, Device device, Stream stream = nullptr);
  /// Adopts the caller's uint8 [experts, slot_bytes] storage: packed earlier, or about to be filled by `reload`.
  /// `status_word` is a zeroed int32 in host memory that the device can write; without one, `status` reports nothing.
  /// Cheap enough to do for each call.
  Experts(const ExpertsSpec& spec, Buffer storage, std::optional<Buffer> status_word = {});

  /// out[t] = Σ_j gates[t, j] · expert(x[t]). `out` is 16-bit [T, H] and may be x.
  void forward(const Input& x, const Routing& routing, const Tensor& out, const Workspace& workspace,
               const Launch& launch = {}) const;
  /// Stops before the weighted sum, which `finalize` does.
  void unreduced(const Input& x, const Routing& routing, const Unreduced& out, const Workspace& workspace,
                 const Launch& launch = {}) const;
  /// out[e, r] = expert e's output for x[e, r], unweighted. Rows past the counts are neither read nor written. The
  /// workspace is that of experts · capacity tokens with top_k 1.
  void batched(const Input& x, const Batches& batches, const Tensor& out, const Workspace& workspace,
               const Launch& launch = {}) const;

  /// Replaces the given slots, or all of them, in place: captured graphs stay valid. Weights may be on the host.
  void reload(const ExpertWeights& weights, std::span<const int> slots = {}, Stream stream = nullptr);
  /// Sets α, β and the limit of every slot. Adopted storage that was never packed needs this once.
  void set_activation(const Activation& activation, Stream stream = nullptr);
  /// Writes the weights back in their plain layout, exactly as they came.
  void unpack(const ExpertWeights& weights, Stream stream = nullptr) const;
  /// The same, into new memory on the layer's device. Biases come as float32, and input scales as [experts].
  [[nodiscard]] OwnedWeights unpack(Stream stream = nullptr) const;
  /// Reads α, β and the limit back, in the shortest form that describes them.
  [[nodiscard]] Activation activation(Stream stream = nullptr) const;

  [[nodiscard]] std::size_t workspace_bytes(std::int64_t max_tokens, int top_k) const;
  /// Reports and clears, without waiting for the device.
  [[nodiscard]] Status status() const;

  [[nodiscard]] const ExpertsSpec& spec() const { return spec_; }
  /// One row of bytes a slot. The layout belongs to this build and is no file format.
  [[nodiscard]] const Buffer& storage() const { return storage_; }
  [[nodiscard]] const std::optional<Buffer>& status_word() const { return status_word_; }
  [[nodiscard]] Device device() const { return storage_.device; }

 private:
  ExpertsSpec spec_;
  Buffer storage_;
  std::optional<Buffer> status_word_;
};

/// Finishes what `Experts::unreduced` left, with the bits that `Experts::forward` gives.
void finalize(const Unreduced& parts, const Tensor& out, const Launch& launch = {});

}  // namespace moesaic
