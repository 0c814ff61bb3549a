#include <cuda/std/chrono>

#include "core/launch_kernel.cuh"
#include "core/occupy.hpp"

namespace moesaic::test {
namespace {

constexpr int kAllSharedBytes = 227 * 1024;

__global__ void spin() {
  namespace chrono = cuda::std::chrono;
  const auto end = chrono::system_clock::now() + chrono::milliseconds(20);
  while (chrono::system_clock::now() < end) __nanosleep(1000);
}

}  // namespace

void occupy_sms(int count, Stream stream) {
  check_cuda(cudaFuncSetAttribute(spin, cudaFuncAttributeMaxDynamicSharedMemorySize, kAllSharedBytes), "load a kernel");
  launch_kernel(spin, {dim3(count), dim3(1), kAllSharedBytes}, in_order(stream));
}

}  // namespace moesaic::test
