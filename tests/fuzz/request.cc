// The bytes of a Compute call, through decoding, admission, every check and the engine. It must be
// answered or refused, within the memory that the server's limits imply.

#include <spdlog/spdlog.h>

#include "server/rpc/service.h"
#include "tests/cpp/samples.h"
#include "tests/fuzz/require.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t most);

namespace lossd {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

std::vector<v1::ComputeRequest> ValidCalls() {
  std::vector<v1::ComputeRequest> calls;
  const std::unique_ptr<Backend> backend = OpenBackend({});
  for (const Request& request : OneOfEachLoss(*backend)) {
    v1::ComputeRequest& message = calls.emplace_back();
    v1::Call& call = *message.mutable_call();
    *call.mutable_loss() = request.loss;
    for (const auto& [name, tensor] : request.inputs) {
      wire::SetInline(tensor, *backend, (*call.mutable_inputs())[name], /*as_values=*/true);
    }
    for (const auto& [name, dtype] : request.gradients) (*call.mutable_gradients())[name];
    if (request.loss.has_logprobs() || request.loss.has_divergence()) {
      v1::Tensor& upstream =
          (*message.mutable_upstream())[request.loss.has_logprobs() ? "logp" : "divergence"];
      wire::SetInline(Random(DType::kF32, {2, 3}, 0), *backend, upstream, /*as_values=*/true);
    }
    v1::ComputeRequest sampled = message;
    sampled.mutable_call()->mutable_sampling()->set_threshold(0.1);
    sampled.mutable_call()->mutable_execution()->set_plan(v1::Execution::SAMPLED);
    v1::ComputeRequest fp8 = message;
    fp8.mutable_call()->mutable_fp8();
    fp8.mutable_call()->mutable_execution()->set_plan(v1::Execution::FP8);
    calls.insert(calls.end(), {sampled, fp8});
  }
  return calls;
}

// Changes a message field by field. Changes of its bytes seldom get past the first check.
class Mutator {
 public:
  explicit Mutator(unsigned seed) : random_(seed) {}

  bool OneIn(unsigned count) { return random_() % count == 0; }
  template <class List>
  auto OneOf(const List& list) {
    return *std::next(std::begin(list), random_() % std::size(list));
  }

  void Change(v1::ComputeRequest& request) {
    wire::Tensors& inputs = *request.mutable_call()->mutable_inputs();
    const std::array all = {&inputs, request.mutable_upstream()};
    if (!inputs.empty() && OneIn(6)) {
      const v1::Tensor copy = OneOf(inputs).second;
      (*OneOf(all))[Name()] = copy;
    } else if (OneIn(6)) {  // one size, wherever it occurs
      const int64_t from = OneOf(std::array{2, 3, 8, 11});
      const int64_t to = Whole();
      for (wire::Tensors* tensors : all) {
        for (auto& [name, tensor] : *tensors)
          std::ranges::replace(*tensor.mutable_shape(), from, to);
      }
    } else {
      std::vector<Message*> parts;
      Collect(request, parts);
      ChangeAField(*(OneIn(4) ? OptionsOf(*request.mutable_call()->mutable_loss()) : OneOf(parts)));
    }
    if (OneIn(8)) return;
    for (wire::Tensors* tensors :
         {request.mutable_call()->mutable_inputs(), request.mutable_upstream()}) {
      for (auto& [name, tensor] : *tensors) FitValues(tensor);
    }
  }

 private:
  int64_t Whole() {
    if (!OneIn(4)) return static_cast<int64_t>(random_() % 13);
    return OneOf(std::array<int64_t, 12>{-1, -100, 64, 65, 257, 1 << 20, INT32_MAX, 1LL << 31,
                                         (1LL << 32) + 1, 1LL << 47, INT64_MAX, INT64_MIN});
  }
  double Real() {
    if (OneIn(2)) return static_cast<double>(Whole());
    return OneOf(std::array<double, 10>{0.1, 0.5, -0.5, 1e-40, 1e-300, 1e30, 1e300, INFINITY,
                                        -INFINITY, NAN});
  }
  std::string Name() {
    return OneOf(std::array{"_input",
                            "_input_sums",
                            "lin_weight",
                            "bias",
                            "target",
                            "nll_target",
                            "ref_input",
                            "ref_input_sums",
                            "ref_weight",
                            "ref_bias",
                            "hidden",
                            "weight",
                            "mask",
                            "student_bias",
                            "teacher_bias",
                            "preference_labels",
                            "kl",
                            "advantages",
                            "ref_per_token_logps",
                            "old_per_token_logps",
                            "vllm_is_ratio",
                            "num_items_in_batch",
                            "attention_mask",
                            "cu_seqlens",
                            "loss",
                            "logp",
                            "entropy",
                            "divergence",
                            ""});
  }

  static Message* OptionsOf(v1::Loss& loss) {
    const FieldDescriptor* kind = loss.GetDescriptor()->FindFieldByNumber(loss.kind_case());
    return kind == nullptr ? &loss : loss.GetReflection()->MutableMessage(&loss, kind);
  }

  static void Collect(Message& message, std::vector<Message*>& parts) {
    parts.push_back(&message);
    const auto& fields = *message.GetReflection();
    std::vector<const FieldDescriptor*> present;
    fields.ListFields(message, &present);
    for (const FieldDescriptor* field : present) {
      if (field->message_type() == nullptr) continue;
      if (!field->is_repeated()) Collect(*fields.MutableMessage(&message, field), parts);
      for (int i = 0; field->is_repeated() && i < fields.FieldSize(message, field); ++i) {
        Collect(*fields.MutableRepeatedMessage(&message, field, i), parts);
      }
    }
  }

  void ChangeAField(Message& message) {
    const auto& kind = *message.GetDescriptor();
    const auto& fields = *message.GetReflection();
    if (kind.field_count() == 0) return;
    const FieldDescriptor* field = kind.field(random_() % kind.field_count());
    const bool many = field->is_repeated();
    const int size = many ? fields.FieldSize(message, field) : 0;
    if (OneIn(6)) {
      if (size == 0) return fields.ClearField(&message, field);
      fields.SwapElements(&message, field, random_() % size, size - 1);
      return fields.RemoveLast(&message, field);
    }
    using R = google::protobuf::Reflection;
    const auto put = [&](auto set, auto add, auto replace, const auto& value) {
      if (!many) return (fields.*set)(&message, field, value);
      if (size == 0 || OneIn(4)) return (fields.*add)(&message, field, value);
      (fields.*replace)(&message, field, random_() % size, value);
    };
    switch (field->cpp_type()) {
      case FieldDescriptor::CPPTYPE_INT64:
        return put(&R::SetInt64, &R::AddInt64, &R::SetRepeatedInt64, Whole());
      case FieldDescriptor::CPPTYPE_DOUBLE:
        return put(&R::SetDouble, &R::AddDouble, &R::SetRepeatedDouble, Real());
      case FieldDescriptor::CPPTYPE_BOOL:
        return put(&R::SetBool, &R::AddBool, &R::SetRepeatedBool, OneIn(2));
      case FieldDescriptor::CPPTYPE_STRING:
        return put(&R::SetString, &R::AddString, &R::SetRepeatedString, Name());
      case FieldDescriptor::CPPTYPE_ENUM:
        return put(&R::SetEnum, &R::AddEnum, &R::SetRepeatedEnum,
                   field->enum_type()->value(random_() % field->enum_type()->value_count()));
      case FieldDescriptor::CPPTYPE_MESSAGE:
        return ChangeAField(many ? *fields.AddMessage(&message, field)
                                 : *fields.MutableMessage(&message, field));
      default:
        return;
    }
  }

  static void FitValues(v1::Tensor& tensor) {
    double count = 1;
    for (const int64_t size : tensor.shape()) count *= size;
    if (tensor.has_packed_rows() && !tensor.shape().empty()) {
      count = static_cast<double>(tensor.packed_rows()) * *tensor.shape().rbegin();
    }
    if (count >= 0 && count <= 1024) tensor.mutable_values()->Resize(static_cast<int>(count), 1);
  }

  std::mt19937 random_;
};

Service& TheService() {
  spdlog::set_level(spdlog::level::off);
  static auto& service =
      *new Service({.workspace_bytes = 16 << 20,
                    .limits = {.tokens = 256, .hidden = 64, .vocab = 256, .request_bytes = 1 << 20},
                    .telemetry = {"off"}},
                   "", [] {});
  return service;
}

}  // namespace

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  static const std::vector<v1::ComputeRequest> valid = ValidCalls();
  Mutator mutator(seed);
  if (mutator.OneIn(8)) return LLVMFuzzerMutate(data, size, most);
  v1::ComputeRequest request;
  if (!request.ParseFromArray(data, size) || !request.has_call() || mutator.OneIn(20)) {
    request = mutator.OneOf(valid);
  }
  mutator.Change(request);
  return request.SerializeToArray(data, most) ? request.ByteSizeLong() : size;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  v1::ComputeRequest request;
  if (!request.ParseFromArray(data, size)) return 0;
  // A larger group would wait for ranks that never come.
  if (request.call().shard().size() > 1) request.mutable_call()->mutable_shard()->set_size(1);
  grpc::ServerContext rpc;
  v1::ComputeResponse response;
  const grpc::Status status = TheService().Compute(&rpc, &request, &response);
  const std::string text = status.error_message();
  const grpc::StatusCode code = status.error_code();
  Require(status.ok() || code == grpc::INVALID_ARGUMENT || code == grpc::NOT_FOUND ||
              (code == grpc::RESOURCE_EXHAUSTED && text.find("host memory") == std::string::npos &&
               !text.starts_with("overloaded")),
          "not a refusal: " + text);
  Require(text.size() <= Error::kMaxTextBytes, "the error is too long");
  Require(!status.ok() || response.gradients().size() == request.call().gradients().size(),
          "a gradient is missing");
  return 0;
}

}  // namespace lossd
