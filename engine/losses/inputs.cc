#include "engine/losses/inputs.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/fail.h"
#include "engine/losses/options.h"
#include "kernels/arrays.h"

namespace lossd {
namespace {

// Kernels index positions and columns with 32 bits, and step a little past the end.
constexpr int64_t kLargestSize = INT32_MAX - (1 << 20);

Shape Leading(const Shape& shape) { return {shape.begin(), shape.end() - 1}; }

void Reserve(Task& task) {
  task.positions.reserve(Elements(task.shape));
  task.targets.reserve(Elements(task.shape));
}

void AddRowWithoutTarget(Task& task, int64_t position) {
  task.positions.push_back(position);
  task.targets.push_back(0);
}

}  // namespace

const Tensor& Inputs::Require(const std::string& name) {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) Refuse("{}: got nothing, want a tensor with these options", name);
  const Device device = found->second.device;
  if (!device.is_cpu() && device != backend_.device()) {
    Refuse("{}: got a tensor on {}, want {}", name, device.name(), backend_.device().name());
  }
  read_.insert(name);
  return found->second;
}

const Tensor& Inputs::Get(const std::string& name, const std::vector<Shape>& shapes) {
  const Tensor& tensor = Require(name);
  if (std::find(shapes.begin(), shapes.end(), tensor.shape) == shapes.end()) {
    std::vector<std::string> wanted(shapes.size());
    std::transform(shapes.begin(), shapes.end(), wanted.begin(), Describe);
    Refuse("{}.shape: got {}, want {}", name, Describe(tensor.shape), fmt::join(wanted, " or "));
  }
  if (tensor.packed_rows) Refuse("{}.packed_rows: got a value, want none", name);
  return tensor;
}

Tensor Inputs::Fetch(const std::string& name, const std::vector<Shape>& shapes) {
  const Tensor& tensor = Get(name, shapes);
  if (await_) await_(name, tensor.bytes());
  return OnHost(backend_, tensor);
}

std::vector<double> Inputs::Numbers(const std::string& name, const std::vector<Shape>& shapes) {
  return Convert<double>(Fetch(name, shapes));
}

std::vector<int64_t> Inputs::Integers(const std::string& name, const Shape& shape) {
  const Tensor tensor = Fetch(name, {shape});
  if (IsFloat(tensor.dtype) || tensor.dtype == DType::kBool) {
    Refuse("{}.dtype: got {}, want an integer type", name, NameOf(tensor.dtype));
  }
  return Convert<int64_t>(tensor);
}

int64_t Inputs::IdsEach(const std::string& name, const Shape& positions, int64_t most) {
  const Tensor& tensor = Require(name);
  if (tensor.shape.empty() || Leading(tensor.shape) != positions) {
    Refuse("{}.shape: got {}, want the positions, {}, and one more dimension", name,
           Describe(tensor.shape), Describe(positions));
  }
  Get(name, {tensor.shape});
  if (IsFloat(tensor.dtype) || tensor.dtype == DType::kBool) {
    Refuse("{}.dtype: got {}, want an integer type", name, NameOf(tensor.dtype));
  }
  if (tensor.cols() > most) {
    Refuse("{}.shape[-1]: got {}, want at most {} ids a token", name, tensor.cols(), most);
  }
  return tensor.cols();
}

Broadcast Inputs::Spread(const std::string& name, const Shape& positions,
                         const std::vector<Shape>& shapes) {
  std::vector<double> values = Numbers(name, shapes);
  const int64_t each = values.empty() ? 1 : Elements(positions) / std::ssize(values);
  return {std::move(values), std::max<int64_t>(each, 1)};
}

const Tensor& Inputs::RequireMatrix(const std::string& name, int rank) {
  const Tensor& tensor = Require(name);
  if (rank == 0 ? tensor.shape.empty() : std::ssize(tensor.shape) != rank) {
    Refuse("{}.shape: got {}, want {} dimensions", name, Describe(tensor.shape),
           rank == 0 ? "one or more" : std::to_string(rank));
  }
  if (!IsCompute(tensor.dtype)) {
    Refuse("{}.dtype: got {}, want float32, float16 or bfloat16", name, NameOf(tensor.dtype));
  }
  const Shape rows = Leading(tensor.shape);
  const auto too_large = [](int64_t size) { return size > kLargestSize; };
  if (too_large(Elements(rows)) ||
      std::any_of(tensor.shape.begin(), tensor.shape.end(), too_large)) {
    Refuse("{}.shape: got {}, want at most {} rows and columns", name, Describe(tensor.shape),
           kLargestSize);
  }
  return tensor;
}

Model Inputs::ReadHead(const ModelRoles& names, const Tensor& hidden) {
  const Tensor& weight = Require(names.weight);
  if (weight.shape.size() != 2 || Elements(weight.shape) == 0) {
    Refuse(
        "{}.shape: got {}, want the whole [V, H] head; gather a ZeRO-3 placeholder or an FSDP "
        "shard first",
        names.weight, Describe(weight.shape));
  }
  RequireMatrix(names.weight, 2);
  const bool adapted = Has(names.adapter());
  const int64_t rank = adapted ? RequireMatrix(names.adapter(), 2).cols() : 0;
  if (adapted) {
    Get(names.adapter(), {{weight.shape[0], std::max<int64_t>(rank, 1)}});
    if (hidden.cols() != weight.cols() + rank) {
      Refuse("{}.shape[-1]: got {}, want {}, the columns of {} and of {}", names.hidden,
             hidden.cols(), weight.cols() + rank, names.weight, names.adapter());
    }
  }
  Get(names.weight, {{weight.shape[0], hidden.cols() - rank}});
  const bool biased = Has(names.bias);
  if (biased && weight.head && weight.head->bias) {
    Refuse("{}: got a tensor, want none, as head '{}' has its own", names.bias, weight.head->name);
  }
  if (biased) {
    Get(names.bias, {{weight.shape[0]}});
    RequireMatrix(names.bias, 1);
  }
  return {names.hidden,
          names.weight,
          biased ? names.bias : "",
          weight.shape[0],
          TransformOf(options_, roles_.temperature_option, names,
                      weight.head ? *weight.head : NamedHead()),
          adapted ? names.adapter() : ""};
}

void Inputs::ReadModel(Task& task, int rank) {
  const ModelRoles& names = roles_.model;
  const Tensor& hidden = RequireMatrix(names.hidden, rank);
  task.shape = Leading(hidden.shape);
  task.model = ReadHead(names, hidden);
  Reserve(task);
}

void Inputs::ReadOther(Task& task, bool may_be_wider) {
  const ModelRoles& names = roles_.other;
  const Tensor& hidden = RequireMatrix(names.hidden, std::ssize(task.shape) + 1);
  if (Leading(hidden.shape) != task.shape) {
    Refuse("{}.shape: got {}, want the positions of {}, {}", names.hidden, Describe(hidden.shape),
           task.model.hidden, Describe(task.shape));
  }
  if (names.weight.empty()) {
    if (hidden.cols() != task.model.vocab) {
      Refuse("{}.shape: got {}, want a column for each of the {} rows of {}", names.hidden,
             Describe(hidden.shape), task.model.vocab, task.model.weight);
    }
    task.other = Model{.hidden = names.hidden, .vocab = hidden.cols()};
    return;
  }
  const Model other = ReadHead(names, hidden);
  if (other.vocab < task.model.vocab || (other.vocab > task.model.vocab && !may_be_wider)) {
    Refuse("{}.shape[0]: got {}, want {}{} as in {}", names.weight, other.vocab,
           may_be_wider ? "at least " : "", task.model.vocab, task.model.weight);
  }
  task.other = other;
}

void Inputs::ReadMatrices(Task& task) {
  const std::string& first = roles_.model.hidden;
  const std::string& second = roles_.other.hidden;
  const Shape shape = RequireMatrix(first, 2).shape;
  if (shape[1] == 0) Refuse("{}.shape: got {}, want at least one column", first, Describe(shape));
  Get(first, {shape});
  task.shape = {shape[0]};
  task.model = {.hidden = first,
                .vocab = shape[1],
                .transform = TransformOf(options_, roles_.temperature_option, roles_.model)};
  if (second.empty()) return;
  Get(second, {shape});
  RequireMatrix(second, 2);
  task.other = Model{.hidden = second, .vocab = shape[1]};
}

void Inputs::ReadSequenceSums(Task& task) {
  task.logit_sums = true;
  if (const NamedHead* head = TransformingHead()) {
    Warn(fmt::format("{}: the logits in the metrics lack the scale and softcap of head '{}'",
                     task.model.weight, head->name));
  }
  const Tensor& hidden = Require(task.model.hidden);
  if (!hidden.packed_rows) return;
  const DType dtype = Get(task.model.sums(), {{task.sequences(), hidden.cols()}}).dtype;
  if (dtype != DType::kF32)
    Refuse("{}.dtype: got {}, want float32", task.model.sums(), NameOf(dtype));
}

void Inputs::Skip(const std::vector<std::string>& names, const std::string& reason) {
  std::vector<std::string> present;
  std::copy_if(names.begin(), names.end(), std::back_inserter(present),
               [this](const std::string& name) { return Has(name); });
  skipped_.insert(names.begin(), names.end());
  if (!present.empty() && !reason.empty()) {
    Warn(fmt::format("{}: unread, because {}", fmt::join(present, ", "), reason));
  }
}

void Inputs::SkipOther(const std::string& reason) {
  Skip({roles_.other.hidden, roles_.other.weight, roles_.other.bias, roles_.other.adapter()},
       reason);
}

void Inputs::SkipOption(const std::string& name, const std::string& reason) {
  WarnUnread(options_, {name}, reason, warnings_);
}

const NamedHead* Inputs::TransformingHead() const {
  const NamedHead* head = tensors_.at(roles_.model.weight).head.get();
  return head != nullptr && (head->logit_scale != 1 || head->softcap != 0) ? head : nullptr;
}

void Inputs::RequirePlainHead(const std::string& advice) const {
  if (const NamedHead* head = TransformingHead()) {
    Refuse("{}: got head '{}', want one without a logit scale or softcap; {}", roles_.model.weight,
           head->name, advice);
  }
}

void Inputs::RefuseUnknown() const {
  for (const auto& [name, tensor] : tensors_) {
    if (!read_.contains(name) && !skipped_.contains(name))
      Refuse("inputs: got '{}', which this loss does not take", name);
  }
}

std::string DescribeIndex(const Shape& shape, int64_t position) {
  Shape index(shape.size());
  for (size_t axis = shape.size(); axis-- > 0; position /= shape[axis]) {
    index[axis] = position % shape[axis];
  }
  return Describe(index);
}

void AddRow(Task& task, int64_t position, int64_t target, const std::string& name) {
  if (target < 0 || target >= task.model.vocab) {
    Refuse("{}{}: got {}, want a token id in [0, {})", name, DescribeIndex(task.shape, position),
           target, task.model.vocab);
  }
  task.positions.push_back(position);
  task.targets.push_back(target);
}

void AddLabelledRows(Task& task, Inputs& inputs, const std::string& labels, int64_t ignore_index) {
  const std::vector<int64_t> targets = inputs.Integers(labels, task.shape);
  for (int64_t at = 0; at < std::ssize(targets); ++at) {
    if (targets[at] != ignore_index) AddRow(task, at, targets[at], labels);
  }
}

void AddUnmaskedRows(Task& task, Inputs& inputs, const std::string& mask, const std::string& ids) {
  const auto targets = ids.empty() ? std::vector<int64_t>() : inputs.Integers(ids, task.shape);
  const bool masked = inputs.Has(mask);
  const auto live = masked ? inputs.Numbers(mask, {task.shape}) : std::vector<double>();
  const int64_t count = Elements(task.shape);
  for (int32_t at = 0; at < count; ++at) {
    if (masked && live[at] == 0) continue;
    if (ids.empty()) {
      AddRowWithoutTarget(task, at);
    } else {
      AddRow(task, at, targets[at], ids);
    }
  }
}

void AddRowsMaskedByLabels(Task& task, Inputs& inputs, const std::string& labels,
                           int64_t ignore_index) {
  const bool masked = inputs.Has(labels);
  if (!masked && !labels.empty()) inputs.SkipOption("ignore_index", labels + " is not given");
  const auto values = masked ? inputs.Integers(labels, task.shape) : std::vector<int64_t>();
  const int64_t count = Elements(task.shape);
  for (int64_t at = 0; at < count; ++at) {
    if (!masked || values[at] != ignore_index) AddRowWithoutTarget(task, at);
  }
}

}  // namespace lossd
