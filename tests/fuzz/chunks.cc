// Chunks, as data or as references into a region, against a model with a flag for each byte.

#include <fuzzer/FuzzedDataProvider.h>

#include <algorithm>

#include "tests/fuzz/require.h"
#include "wire/incoming.h"

namespace lossd {
namespace {

constexpr int kMissing = -1;
using Model = std::map<std::string, std::vector<int>>;  // each streamed byte, or kMissing

// Mostly small, as few others are accepted.
uint64_t Number(FuzzedDataProvider& input) {
  const auto small = input.ConsumeIntegral<uint8_t>();
  if (small < 240) return small % 80;
  return small < 248 ? 240 - uint64_t{small} : input.ConsumeIntegral<uint64_t>();
}

std::string Name(FuzzedDataProvider& input) { return input.PickValueInArray({"a", "b", "c"}); }

template <class Call>
bool Accepted(Call call) {
  try {
    call();
    return true;
  } catch (const Error& error) {
    Require(error.code() == Code::kInvalidArgument, error.what());
    return false;
  }
}

bool Apply(const v1::Chunk& chunk, const wire::Region& region, Model& model) {
  std::string_view bytes = chunk.data();
  if (chunk.has_shared()) {
    const auto end = static_cast<__uint128_t>(chunk.shared().offset()) + chunk.shared().bytes();
    if (chunk.has_data() || end > static_cast<uint64_t>(region.bytes)) return false;
    bytes = {region.data() + chunk.shared().offset(), chunk.shared().bytes()};
  }
  if (!model.contains(chunk.tensor())) return false;
  std::vector<int>& tensor = model.at(chunk.tensor());
  const uint64_t offset =
      chunk.has_offset() ? chunk.offset() : std::ranges::find(tensor, kMissing) - tensor.begin();
  if (static_cast<__uint128_t>(offset) + bytes.size() > tensor.size()) return false;
  const std::span target = std::span(tensor).subspan(offset, bytes.size());
  if (std::ranges::count(target, kMissing) != std::ssize(bytes)) return false;
  std::ranges::transform(bytes, target.begin(), [](unsigned char byte) { return byte; });
  return true;
}

void Compare(const wire::Incoming& incoming, const Model& model) {
  bool whole = true;
  for (const auto& [name, want] : model) {
    const int64_t prefix = std::ranges::find(want, kMissing) - want.begin();
    whole = whole && prefix == std::ssize(want);
    Require(incoming.WaitFor(name, prefix, {}) && !incoming.WaitFor(name, prefix + 1, {}),
            "the landed prefix is wrong");
    const auto got = incoming.tensors().at(name).values<unsigned char>();
    for (size_t i = 0; i < want.size(); ++i) {
      if (want[i] != kMissing && want[i] != got[i]) Require(false, "a byte is wrong");
    }
  }
  Require(incoming.WaitForAll({}) == whole && Accepted([&] { incoming.RequireAll(); }) == whole,
          "it is wrong about being complete");
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  wire::Tensors messages;
  do {
    v1::Tensor& message = messages[Name(input)];
    message.set_dtype(
        static_cast<v1::DType>(input.ConsumeIntegralInRange<int>(v1::DType_MIN, v1::DType_MAX)));
    while (input.ConsumeBool()) message.add_shape(Number(input));
    if (input.ConsumeBool()) message.set_packed_rows(Number(input));
    message.set_streamed(!input.ConsumeBool());
    if (input.ConsumeBool()) message.set_data(input.ConsumeBytesAsString(Number(input)));
  } while (input.ConsumeBool());

  auto region = std::make_shared<wire::Region>(wire::Region{1, 64, AllocateOnHost(64)});
  for (int i = 0; i < region->bytes; ++i) region->data()[i] = static_cast<char>(3 * i);
  wire::Copier copier({});
  std::optional<wire::Incoming> incoming;
  Accepted([&] {
    const int64_t bytes = wire::DeclaredBytes(wire::AllOf(messages));
    Require(bytes >= 0, "the declared size is negative");
    if (bytes > 4096) return;  // as admission would
    incoming.emplace(wire::AllOf(messages), copier.backend(), [&](uint64_t) { return region; });
  });
  if (!incoming) return 0;
  Model model;
  for (const auto& [name, tensor] : incoming->tensors()) {
    if (messages.at(name).streamed()) model[name].assign(tensor.bytes(), kMissing);
  }

  while (input.remaining_bytes() > 0) {
    v1::Chunk chunk;
    chunk.set_tensor(Name(input));
    if (input.ConsumeBool()) chunk.set_offset(Number(input));
    if (input.ConsumeBool()) chunk.set_data(input.ConsumeBytesAsString(Number(input)));
    if (input.ConsumeBool()) {
      chunk.mutable_shared()->set_offset(Number(input));
      chunk.mutable_shared()->set_bytes(Number(input));
    }
    Require(Accepted([&] { incoming->Put(chunk, copier); }) == Apply(chunk, *region, model),
            "a good chunk was refused, or a bad one taken");
  }
  Compare(*incoming, model);
  return 0;
}

}  // namespace lossd
