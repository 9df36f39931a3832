#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <future>

#include "kernels/arrays.h"
#include "lossd/error.h"
#include "tests/cpp/samples.h"

namespace lossd {

inline auto FailsWith(Code code, const std::string& text) {
  return testing::Throws<Error>(
      testing::AllOf(testing::Property(&Error::code, code),
                     testing::Property(&Error::what, testing::HasSubstr(text))));
}

inline constexpr int kThreads = 4;

inline void OnEachThread(const std::function<void(int)>& work) {
  std::array<std::future<void>, kThreads> threads;
  for (int i = 0; i < kThreads; ++i) threads[i] = std::async(std::launch::async, work, i);
  for (std::future<void>& thread : threads) thread.get();
}

// Runs each test on the CPU and, if there is one, on the GPU.
class DeviceTest : public testing::TestWithParam<Device> {
 protected:
  void SetUp() override {
    if (!GetParam().is_cpu() && !CudaProblem().empty()) GTEST_SKIP() << "needs a GPU";
    backend_ = OpenBackend({GetParam()});
  }

  Tensor Put(const Tensor& tensor) { return OnDevice(*backend_, tensor); }
  std::vector<double> Get(const Tensor& tensor) {
    return Convert<double>(OnHost(*backend_, tensor));
  }

  std::unique_ptr<Backend> backend_;
};

#define LOSSD_ON_EACH_DEVICE(suite)                                         \
  INSTANTIATE_TEST_SUITE_P(On, suite, testing::Values(Device{}, Device{0}), \
                           [](const auto& test) { return test.param.is_cpu() ? "Cpu" : "Gpu"; })

}  // namespace lossd
