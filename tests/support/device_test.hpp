#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <functional>
#include <initializer_list>
#include <ostream>
#include <string>

#include "moesaic/error.hpp"
#include "moesaic/tensor.hpp"

namespace moesaic {

/// How GoogleTest prints a device.
inline std::ostream& operator<<(std::ostream& out, Device device) { return out << name_of(device); }

namespace test {

/// Tests that run once a device, and report a skip where there is no Hopper GPU:
///
///     using Copy = DeviceTest;
///     ON_BOTH_DEVICES(Copy);
///     TEST_P(Copy, KeepsBits) { ... device() ... }
class DeviceTest : public ::testing::TestWithParam<Device::Kind> {
 protected:
  void SetUp() override {
    if (GetParam() == Device::Kind::cuda && !Device::best().is_cuda()) GTEST_SKIP() << "no Hopper GPU";
  }

  static Device device() { return GetParam() == Device::Kind::cuda ? Device::best() : Device::cpu(); }
  static Buffer on_device(const Tensor& tensor) { return Buffer::copy_of(tensor, device()); }
};

inline std::string device_suffix(const ::testing::TestParamInfo<Device::Kind>& info) {
  return info.param == Device::Kind::cuda ? "cuda" : "cpu";
}

}  // namespace test
}  // namespace moesaic

#define ON_DEVICES(Suite, ...) \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::testing::Values(__VA_ARGS__), ::moesaic::test::device_suffix)
#define ON_BOTH_DEVICES(Suite) ON_DEVICES(Suite, ::moesaic::Device::Kind::cpu, ::moesaic::Device::Kind::cuda)
#define ON_GPU(Suite) ON_DEVICES(Suite, ::moesaic::Device::Kind::cuda)

/// The statement throws ValueError (or TypeError), with a message that holds each of the given texts.
#define EXPECT_REFUSED(statement, ...) \
  EXPECT_TRUE(::moesaic::test::is_refused([&] { static_cast<void>(statement); }, {__VA_ARGS__}))

namespace moesaic::test {

::testing::AssertionResult is_refused(const std::function<void()>& call, std::initializer_list<std::string> texts);

}  // namespace moesaic::test
