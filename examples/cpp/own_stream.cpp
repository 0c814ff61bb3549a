// Runs one layer as an engine would: on its own stream, in its own memory, from a CUDA graph.

#include <cuda_runtime_api.h>

#include <memory>
#include <moesaic/experts.hpp>
#include <stdexcept>

#include "toy.hpp"

namespace {

using namespace moesaic;
using toy::kExperts, toy::kWidth, toy::kTokens, toy::kTopK;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

/// Stands for the engine's allocator. A Buffer is a view and whatever keeps its memory alive.
Buffer engine_memory(DType dtype, Device device, std::initializer_list<std::int64_t> shape) {
  Tensor view = Tensor::of(nullptr, dtype, device, shape);
  check(cudaMalloc(&view.data, view.bytes()));
  return {view, std::shared_ptr<void>(view.data, cudaFree)};
}

}  // namespace

int main() {
  const Device device = Device::best();
  if (!device.is_cuda()) {
    std::puts("There is no Hopper GPU here.");
    return 0;
  }
  check(cudaSetDevice(device.index));
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));

  // The weights go from the host straight into the engine's storage.
  const auto on_host = [](const auto& values) {
    return Weights{Tensor::of(values.data(), DType::bf16, Device::cpu(), {kExperts, kWidth, kWidth})};
  };
  const ExpertWeights weights{.gate = {}, .up = on_host(toy::up), .down = on_host(toy::down)};
  const ExpertsOptions options{.activation = {ActivationKind::relu}};
  const ExpertsSpec spec = ExpertsSpec::of(weights, options);
  Experts experts(spec, engine_memory(DType::u8, device, {kExperts, std::int64_t(spec.slot_bytes(device.kind))}));
  experts.set_activation(options.activation, stream);
  experts.reload(weights, {}, stream);

  const Buffer scratch = engine_memory(DType::u8, device, {std::int64_t(experts.workspace_bytes(kTokens, kTopK))});
  const Workspace workspace(scratch, stream);
  const auto upload = [&](const auto& values, DType dtype, std::int64_t columns) {
    Buffer buffer = engine_memory(dtype, device, {kTokens, columns});
    check(cudaMemcpyAsync(buffer.data, values.data(), buffer.bytes(), cudaMemcpyHostToDevice, stream));
    return buffer;
  };
  const Buffer x = upload(toy::x, DType::bf16, kWidth);
  const Buffer ids = upload(toy::ids, DType::i32, kTopK);
  const Buffer gates = upload(toy::gates, DType::fp32, kTopK);
  const Buffer out = engine_memory(DType::bf16, device, {kTokens, kWidth});

  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  experts.forward(x, {ids, gates}, out, workspace, {.stream = stream});
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphInstantiate(&executable, graph));
  check(cudaGraphLaunch(executable, stream));

  std::vector<std::uint16_t> y(toy::x.size());
  check(cudaMemcpyAsync(y.data(), out.data, out.bytes(), cudaMemcpyDeviceToHost, stream));
  check(cudaStreamSynchronize(stream));
  check(cudaGraphExecDestroy(executable));
  check(cudaGraphDestroy(graph));
  check(cudaStreamDestroy(stream));
  return toy::report(y);
}
