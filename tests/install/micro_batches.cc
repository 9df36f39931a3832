// Prints a head's gradient over three micro-batches twice: as a server sums it, and as the sum of
// what the in-process engine gives for each.
//
//   micro_batches ADDRESS
#include <lossd/client.h>
#include <lossd/engine.h>
#include <lossd/gradient_sum.h>

#include <exception>
#include <iostream>
#include <vector>

namespace {

using lossd::DType;
using lossd::HostTensor;

constexpr int kMicroBatches = 3;

lossd::Request MicroBatch(double index, const lossd::Tensor& weight) {
  const auto hidden = HostTensor(DType::kF32, {1, 2}, std::vector{1.0, index});
  const auto target = HostTensor(DType::kI64, {1}, std::vector{index});
  return lossd::calls::LinearCrossEntropy({}, {hidden, weight}, target);
}

void Print(const char* label, const lossd::Tensor& tensor) {
  std::cout << label;
  for (const float value : tensor.values<float>()) std::cout << ' ' << value;
  std::cout << '\n';
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) return 2;
  const lossd::Context context;
  const lossd::TensorMap upstream = {{"loss", lossd::Scalar(1)}};
  const auto weight = HostTensor(DType::kF32, {3, 2}, std::vector{1.0, 0.0, 0.0, 1.0, -1.0, 0.5});

  lossd::Client client(argv[1]);
  lossd::GradientSum sum;
  for (int index = 0; index < kMicroBatches; ++index) {
    const auto request = MicroBatch(index, weight);
    const auto step = client.Forward(request, context).step;
    if (index + 1 < kMicroBatches) {
      sum.Add(*step, "lin_weight", request.inputs, upstream, context);
    } else {
      const auto gradients =
          sum.Collect(*step, "lin_weight", DType::kF32, request.inputs, upstream, context);
      Print("server", gradients.tensors.at("lin_weight"));
    }
  }

  lossd::Engine engine;
  const auto total = HostTensor(DType::kF32, weight.shape);
  for (int index = 0; index < kMicroBatches; ++index) {
    const auto request = MicroBatch(index, weight);
    const auto step = engine.Forward(request, context).step;
    const auto gradients = step->Backward(request.inputs, upstream, context);
    const auto term = gradients.tensors.at("lin_weight").values<float>();
    for (size_t i = 0; i < term.size(); ++i) total.values<float>()[i] += term[i];
  }
  Print("engine", total);
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
