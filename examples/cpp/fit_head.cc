// Fits a head of three tokens by gradient descent, with a server computing the cross-entropy.
//
//   fit_head [ADDRESS]
#include <lossd/client.h>

#include <exception>
#include <iostream>
#include <vector>

int main(int argc, char** argv) try {
  using lossd::DType;
  lossd::Client client(argc > 1 ? argv[1] : "127.0.0.1:50051");
  const lossd::Context context;  // tensors are on the CPU

  const auto hidden = lossd::HostTensor(DType::kF32, {2, 2}, std::vector{1.0, 0.0, 0.0, 1.0});
  const auto target = lossd::HostTensor(DType::kI64, {2}, std::vector{2.0, 0.0});
  const auto weight = lossd::HostTensor(DType::kF32, {3, 2});

  for (int step = 0; step < 5; ++step) {
    const auto request = lossd::calls::LinearCrossEntropy({}, {hidden, weight}, target);
    const auto result = client.Forward(request, context);
    std::cout << "loss " << result.outputs.at("loss").values<float>()[0] << '\n';

    const auto gradients =
        result.step->Backward(request.inputs, {{"loss", lossd::Scalar(1)}}, context);
    const auto gradient = gradients.tensors.at("lin_weight").values<float>();
    for (size_t i = 0; i < gradient.size(); ++i) weight.values<float>()[i] -= 2 * gradient[i];
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
