#pragma once

#include "moesaic/launch.hpp"
#include "routing/logits_call.hpp"
#include "routing/selection.hpp"

/// The two stages of routing. Arguments are checked and not empty, and their device is current.
namespace moesaic::routing {

/// Each runs on the device of its tensors.
void compute_logits(const LogitsCall& call, const Launch& launch);
void choose(const Selection& selection, const ChoiceTensors& out, const Launch& launch);

namespace cpu {

void compute_logits(const LogitsCall& call);
void choose(const Selection& selection, const ChoiceTensors& out);

}  // namespace cpu

namespace gpu {

void compute_logits(const LogitsCall& call, const Launch& launch);
void choose(const Selection& selection, const ChoiceTensors& out, const Launch& launch);

/// Loads every routing kernel on the current device, the first time it is called for that device.
void prepare(Device device);
/// The part of `prepare` that concerns `choose`.
void load_choose_kernels();

}  // namespace gpu
}  // namespace moesaic::routing
