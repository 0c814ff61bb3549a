#include "bench/machine.hpp"

#include <chrono>
#include <vector>

namespace moesaic::bench {
namespace {

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

}  // namespace

std::string hardware_name(Device device) { return device.is_cuda() ? properties_of(device).name : "CPU"; }

Stream timing_stream([[maybe_unused]] Device device) {
  if constexpr (kHasCuda) {
    if (device.is_cuda()) return gpu::stream();
  }
  return nullptr;
}

Replay::Replay(Device device, const std::function<void()>& enqueue) : device_(device), replay_(enqueue) {
  if constexpr (kHasCuda) {
    if (device.is_cuda()) replay_ = gpu::capture(enqueue);
  }
}

void Replay::run() const {
  replay_();
  synchronize(device_, timing_stream(device_));
}

double Replay::median_us(int samples) const {
  if constexpr (kHasCuda) {
    if (device_.is_cuda()) return median(gpu::time_replays(replay_, samples));
  }
  replay_();
  return median_of([&] { return elapsed_us(replay_); }, samples);
}

double elapsed_us(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
}

double median_of(const std::function<double()>& sample, int samples) {
  std::vector<double> values(samples);
  std::ranges::generate(values, sample);
  return median(values);
}

}  // namespace moesaic::bench
