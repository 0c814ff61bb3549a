#include "bench/machine.hpp"

#include <chrono>
#include <thread>
#include <vector>

namespace moesaic::bench {
namespace {

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

/// Heavy work leaves a GPU's clocks low for a while, which would count against whatever is timed next.
[[maybe_unused]] void rest_after(double busy_us) {
  constexpr double kLongestUs = 1e6;
  std::this_thread::sleep_for(std::chrono::duration<double, std::micro>(std::min(2 * busy_us, kLongestUs)));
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
    if (device_.is_cuda()) {
      const double us = median(gpu::time_replays(replay_, samples));
      rest_after(us * (samples + 1));
      return us;
    }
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
