#include "server/rpc/self_test.h"

#include <cmath>

#include "base/fail.h"
#include "engine/losses/loss.h"
#include "engine/runner.h"
#include "kernels/arrays.h"

namespace lossd {
namespace {

using Values = std::map<std::string, std::vector<double>>;

// The test step. Its inputs are exact in fp32.
struct TinyStep {
  static constexpr int64_t kRows = 8;
  static constexpr int64_t kHidden = 16;
  static constexpr int64_t kVocab = 32;

  TinyStep() {
    for (int i = 0; i < kRows * kHidden; ++i) hidden.push_back((i * 7 % 13 - 6) / 8.0);
    for (int i = 0; i < kVocab * kHidden; ++i) weight.push_back((i * 5 % 11 - 5) / 8.0);
    for (int row = 0; row < kRows; ++row) target.push_back(row * 3);
  }

  Values Expected() const {
    double loss = 0;
    std::vector<double> of_hidden(hidden.size());
    std::vector<double> of_weight(weight.size());
    for (int64_t row = 0; row < kRows; ++row) {
      std::vector<double> odds(kVocab);
      double sum = 0;
      for (int64_t id = 0; id < kVocab; ++id) {
        double logit = 0;
        for (int64_t k = 0; k < kHidden; ++k) {
          logit += hidden[row * kHidden + k] * weight[id * kHidden + k];
        }
        sum += odds[id] = std::exp(logit);
      }
      const auto wanted = static_cast<int64_t>(target[row]);
      loss -= std::log(odds[wanted] / sum) / kRows;
      for (int64_t id = 0; id < kVocab; ++id) {
        const double slope = (odds[id] / sum - (id == wanted ? 1 : 0)) / kRows;
        for (int64_t k = 0; k < kHidden; ++k) {
          of_hidden[row * kHidden + k] += slope * weight[id * kHidden + k];
          of_weight[id * kHidden + k] += slope * hidden[row * kHidden + k];
        }
      }
    }
    return {{"loss", {loss}}, {"_input", of_hidden}, {"lin_weight", of_weight}};
  }

  Values Computed(const Placement& placement) const {
    const std::unique_ptr<Backend> backend = OpenBackend(placement);
    const auto put = [&](DType dtype, const Shape& shape, const std::vector<double>& values) {
      const Tensor host = HostTensor(dtype, shape, values);
      Tensor tensor = Allocated(*backend, host);
      backend->Upload(tensor.data, host.data, host.bytes());
      return tensor;
    };
    Request request;
    request.loss.mutable_linear_cross_entropy();
    request.inputs = {{"_input", put(DType::kF32, {kRows, kHidden}, hidden)},
                      {"lin_weight", put(DType::kF32, {kVocab, kHidden}, weight)},
                      {"target", put(DType::kI64, {kRows}, target)}};
    request.gradients = {{"_input", DType::kF32}, {"lin_weight", DType::kF32}};
    backend->Synchronize();

    StepRunner engine(std::nullopt);
    EngineContext context{{placement}};
    context.served = true;
    const EngineResult result = engine.Forward(request, context);
    backend->Synchronize();
    result.scores->RethrowFailure();
    const TensorMap upstream = {{"loss", Scalar(1)}};
    TensorMap tensors = result.step->Backward(request.inputs, upstream, context).tensors;
    backend->Synchronize();
    tensors["loss"] = result.outputs.at("loss");
    Values values;
    for (const auto& [name, tensor] : tensors)
      values[name] = Convert<double>(OnHost(*backend, tensor));
    return values;
  }

  std::vector<double> hidden;
  std::vector<double> weight;
  std::vector<double> target;
};

// It is to tell a working device from a broken one, so it is far above fp32's rounding.
constexpr double kSelfTestTolerance = 1e-3;

double RelativeError(const std::vector<double>& got, const std::vector<double>& want) {
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < want.size(); ++i) {
    error += std::pow(got.at(i) - want[i], 2);
    norm += std::pow(want[i], 2);
  }
  return std::sqrt(error / norm);
}

}  // namespace

void SelfTest(Device device, Allocator* allocator) {
  // Outside the `try`: the error for a device that does not exist is clear as it is.
  const Placement placement{device, CreateStream(device), allocator};
  try {
    const TinyStep step;
    const Values computed = step.Computed(placement);
    for (const auto& [name, want] : step.Expected()) {
      if (const double error = RelativeError(computed.at(name), want);
          !(error < kSelfTestTolerance)) {
        Fail(Code::kInternal, "the result for {} has a relative error of {:.2g}", name, error);
      }
    }
    OpenBackend(placement)->Trim();
  } catch (const Error& error) {
    Fail(Code::kFailedPrecondition, "a test step on {} failed: {}", device.name(), error.what());
  }
}

}  // namespace lossd
