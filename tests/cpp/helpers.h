#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>

#include "kernels/arrays.h"
#include "kernels/error.h"

namespace lossd {

// Values that every compute type holds exactly.
inline Tensor Random(DType dtype, const Shape& shape, int seed) {
  std::mt19937 engine(seed);
  std::vector<double> values(Elements(shape));
  for (double& value : values) value = (static_cast<int>(engine() % 129) - 64) / 64.0;
  return HostTensor(dtype, shape, values);
}

inline Tensor Numbers(DType dtype, const Shape& shape, const std::vector<double>& values) {
  return HostTensor(dtype, shape, values);
}

inline auto FailsWith(Code code, const std::string& text) {
  return testing::Throws<Error>(
      testing::AllOf(testing::Property(&Error::code, code),
                     testing::Property(&Error::what, testing::HasSubstr(text))));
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
