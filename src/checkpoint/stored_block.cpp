#include "checkpoint/stored_block.hpp"

#include <algorithm>
#include <cmath>

namespace moesaic::checkpoint {
namespace {

/// Takes the hub's name, or else the one that transformers has in memory and may save under.
Piece find(BlockTensors& tensors, std::string_view on_hub, std::string_view in_memory = {}) {
  return tensors.get(tensors.claim(on_hub) || !tensors.claim(in_memory) ? on_hub : in_memory);
}

Piece shaped(Piece piece, std::initializer_list<std::int64_t> shape) {
  expect_shape(piece.label(), piece, shape);
  return piece;
}

Buffer checked_bias(const Piece& bias) {
  Buffer values = converted(bias, DType::fp32, Rounding::refused);
  if (std::ranges::any_of(elements_of<float>(values), [](float value) { return std::isnan(value); })) {
    bias.refuse("holds NaN");
  }
  return values;
}

void check_table(const Piece& table, int experts) {
  for (const std::int64_t id : integers_of(table)) {
    if (id < 0 || id >= experts) table.refuse("names expert {}, but the model has {}", id, experts);
  }
}

}  // namespace

LayerInfo declared_block(const Architecture& model, const Quantizer& quantizer, LayerId id) {
  const Family& family = *model.family;
  const bool hashed = !id.draft && model.layers[id.index] == LayerKind::hashed;
  const bool shared = model.shared_width > 0;
  return {.id = id,
          .router = model.router,
          .selection_bias = !hashed && !family.tensors.selection_bias.empty(),
          .logit_bias = !family.tensors.logit_bias.empty(),
          .hashed = hashed,
          .activation = model.activation,
          .experts = declared_spec(model, quantizer, Role::routed),
          .shared = shared ? std::optional(declared_spec(model, quantizer, Role::shared)) : std::nullopt,
          .shared_gate = shared && !family.shared->gate.empty()};
}

StoredBlock::StoredBlock(const Architecture& model, const Quantizer& quantizer, BlockTensors& tensors, LayerId id,
                         std::optional<Math> math)
    : info_(declared_block(model, quantizer, id)),
      router_weight_(
          shaped(real(find(tensors, model.family->tensors.router, "router.weight")), {model.experts, model.hidden})),
      routed_(model, quantizer, tensors, Role::routed) {
  const TensorNames& names = model.family->tensors;
  if (info_.selection_bias) {
    selection_bias_ =
        shaped(real(find(tensors, names.selection_bias, "gate.e_score_correction_bias")), {model.experts});
  }
  if (info_.logit_bias) logit_bias_ = shaped(real(find(tensors, names.logit_bias)), {model.experts});
  if (info_.hashed) {
    table_ = shaped(find(tensors, "gate.tid2eid"), {kAnySize, model.router.top_k});
    expect_dtype(table_->label(), *table_, {DType::i32, DType::i64});
    tensors.claim(names.selection_bias);  // it steers a choice that the table has already made
  }
  if (info_.shared_gate) shared_gate_ = shaped(real(find(tensors, model.family->shared->gate)), {1, model.hidden});

  if (info_.shared) {
    shared_.emplace(model, quantizer, tensors, Role::shared);
    shared_->choose_math(shared_->spec().format == routed_.spec().format ? math : std::nullopt);
    info_.shared = shared_->spec();
  }
  routed_.choose_math(math);
  info_.experts = routed_.spec();
  tensors.refuse_unclaimed();
}

Block StoredBlock::load(const LoadOptions& options, const std::optional<Share>& share) const {
  const auto on_device = [&](const Tensor& tensor) { return Buffer::copy_of(tensor, options.device, options.stream); };
  Router router = info_.router;
  if (selection_bias_) router.bias = on_device(checked_bias(*selection_bias_));
  if (table_) {
    check_table(*table_, info_.experts.experts);
    router.table = on_device(*table_);
  }
  Block block{.router = router,
              .experts = routed_.load(info_.activation, options, share),
              .router_weight = on_device(router_weight_)};
  if (logit_bias_) block.router_bias = on_device(checked_bias(*logit_bias_));
  if (shared_) block.shared = shared_->load(info_.activation, options);
  if (shared_gate_) block.shared_gate = on_device(*shared_gate_);
  synchronize(options.device, options.stream);
  return block;
}

}  // namespace moesaic::checkpoint
