#include "tests/soak/forms.h"

#include "engine/losses/roles.h"
#include "kernels/arrays.h"

namespace lossd::soak {
namespace {

constexpr int64_t kAdapterColumns = 8;

// Shaped like the positions, with `last` as one more dimension unless it is 0.
template <class Value>
Tensor ByPosition(const Request& request, DType dtype, int64_t last, Value value,
                  Backend& backend) {
  Shape shape = request.inputs.at(RolesOf(request.loss).model.hidden).shape;
  shape.pop_back();
  if (last > 0) shape.push_back(last);
  std::vector<double> values(Elements(shape));
  for (int64_t at = 0; at < std::ssize(values); ++at) values[at] = value(at);
  return OnDevice(backend, HostTensor(dtype, shape, values));
}

int64_t VocabOf(const Request& request) {
  return request.inputs.at(RolesOf(request.loss).model.weight).rows();
}

Tensor Columns(const Tensor& matrix, int64_t first, int64_t count, Backend& backend) {
  Tensor part = Allocated(backend, {matrix.dtype, {matrix.rows(), count}});
  CopyRows(backend, MatrixOf(part), MatrixOf(matrix).Cols(first, count));
  return part;
}

}  // namespace

void Pack(Request& request) {
  const Shape grid = request.inputs.at(RolesOf(request.loss).model.hidden).shape;
  const std::set<std::string> heads = HeadInputs(request.loss);
  for (auto& [name, tensor] : request.inputs) {
    if (heads.contains(name) || tensor.shape.size() < 2) continue;
    tensor.shape[1] *= std::exchange(tensor.shape[0], 1);
  }
  std::vector<double> offsets;
  for (int64_t sequence = 0; sequence <= grid[0]; ++sequence) offsets.push_back(sequence * grid[1]);
  request.inputs[kOffsetsInput] = HostTensor(DType::kI32, {grid[0] + 1}, offsets);
}

void AddFullSupports(Request& request, Backend& backend) {
  const int64_t vocab = VocabOf(request);
  request.inputs["support_ids"] = ByPosition(
      request, DType::kI32, vocab, [&](int64_t at) { return at % vocab; }, backend);
}

void AddUnusedSets(Request& request, Backend& backend) {
  const int64_t vocab = VocabOf(request);
  // With padding, which is -1.
  request.inputs["score_ids"] = ByPosition(
      request, DType::kI64, 5, [&](int64_t at) { return at * 7 % vocab - 1; }, backend);
  request.inputs["temperatures"] = ByPosition(
      request, DType::kF32, 0, [](int64_t) { return 1; }, backend);
  request.loss.mutable_logprobs()->set_top_k(3);
}

void SplitOffAdapter(Request& request, Backend& backend) {
  const ModelRoles names = RolesOf(request.loss).model;
  const Tensor whole = request.inputs.at(names.weight);
  const int64_t own = whole.cols() - kAdapterColumns;
  request.inputs[names.weight] = Columns(whole, 0, own, backend);
  request.inputs[names.adapter()] = Columns(whole, own, kAdapterColumns, backend);
  if (request.gradients.contains(names.weight)) {
    request.gradients[names.adapter()] = request.gradients.at(names.weight);
  }
}

void JoinAdapter(const Request& request, TensorMap& gradients, Backend& backend) {
  const ModelRoles names = RolesOf(request.loss).model;
  const auto adapter = gradients.extract(names.adapter());
  if (!adapter) return;
  Tensor& weight = gradients.at(names.weight);
  const Tensor whole =
      Allocated(backend, {weight.dtype, {weight.rows(), weight.cols() + kAdapterColumns}});
  CopyRows(backend, MatrixOf(whole).Cols(0, weight.cols()), MatrixOf(weight));
  CopyRows(backend, MatrixOf(whole).Cols(weight.cols(), kAdapterColumns),
           MatrixOf(adapter.mapped()));
  weight = whole;
}

}  // namespace lossd::soak
