// Runs one layer on a Hopper GPU, or on the CPU where there is none.

#include <moesaic/experts.hpp>

#include "toy.hpp"

int main() {
  using namespace moesaic;
  using toy::kExperts, toy::kWidth, toy::kTokens, toy::kTopK;

  const Device device = Device::best();
  std::printf("Running on %s.\n", name_of(device).c_str());
  const auto upload = [&](const void* data, DType dtype, std::initializer_list<std::int64_t> shape) {
    return Buffer::copy_of(Tensor::of(data, dtype, Device::cpu(), shape), device);
  };

  const Experts experts({.gate = {},
                         .up = {upload(toy::up.data(), DType::bf16, {kExperts, kWidth, kWidth})},
                         .down = {upload(toy::down.data(), DType::bf16, {kExperts, kWidth, kWidth})}},
                        {.activation = {ActivationKind::relu}});
  const Workspace workspace(device, experts.workspace_bytes(kTokens, kTopK));

  const Buffer x = upload(toy::x.data(), DType::bf16, {kTokens, kWidth});
  const Buffer ids = upload(toy::ids.data(), DType::i32, {kTokens, kTopK});
  const Buffer gates = upload(toy::gates.data(), DType::fp32, {kTokens, kTopK});
  experts.forward(x, {ids, gates}, /*out=*/x, workspace);

  std::vector<std::uint16_t> y(toy::x.size());
  copy(x, Tensor::of(y.data(), DType::bf16, Device::cpu(), {kTokens, kWidth}));
  return toy::report(y);
}
