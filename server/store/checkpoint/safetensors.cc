#include "server/store/checkpoint/safetensors.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "base/fail.h"

namespace lossd::checkpoint {
namespace {

using nlohmann::json;

constexpr uint64_t kLargestHeader = 100'000'000;

// 0 for a type that this code does not know, whose size then goes unchecked.
int BitsOf(const std::string& dtype) {
  static const std::map<std::string, int> bits = {
      {"F64", 64},    {"I64", 64},    {"U64", 64},  {"F32", 32}, {"I32", 32},
      {"U32", 32},    {"F16", 16},    {"BF16", 16}, {"I16", 16}, {"U16", 16},
      {"F8_E4M3", 8}, {"F8_E5M2", 8}, {"I8", 8},    {"U8", 8},   {"BOOL", 8}};
  return bits.contains(dtype) ? bits.at(dtype) : 0;
}

// Refuses duplicate tensor names, of which the parser would silently keep the last, and deep
// nesting, which would overflow the stack when a value is copied or printed.
json ParseStrictly(const std::string& text) {
  std::set<std::string> names;
  return json::parse(text, [&](int depth, json::parse_event_t event, const json& value) {
    if (depth > 8) Refuse("the header is nested too deeply");
    if (depth == 1 && event == json::parse_event_t::key &&
        !names.insert(value.get<std::string>()).second) {
      Refuse("the header names '{}' twice", value.get<std::string>());
    }
    return true;
  });
}

std::vector<int64_t> Sizes(const std::string& name, const json& entry, const char* field) {
  const json& list = entry.at(field);
  const auto valid = [](const json& size) {
    return size.is_number_unsigned() && size.get<uint64_t>() <= INT64_MAX;
  };
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), valid)) {
    Refuse("{}.{}: got {}, want a list of sizes", name, field, list.dump().substr(0, 80));
  }
  return list.get<std::vector<int64_t>>();
}

Entry EntryOf(const std::string& name, const json& fields) {
  const std::vector<int64_t> span = Sizes(name, fields, "data_offsets");
  if (span.size() != 2 || span[1] < span[0]) {
    Refuse("{}.data_offsets: got {}, want a beginning and an end", name, Describe(span));
  }
  Entry entry{fields.at("dtype").get<std::string>(), Sizes(name, fields, "shape"), span[0],
              span[1] - span[0]};
  int64_t bytes = BitsOf(entry.dtype) / 8;
  bool overflow = false;
  for (const int64_t size : entry.shape) overflow |= __builtin_mul_overflow(bytes, size, &bytes);
  if (BitsOf(entry.dtype) > 0 && (overflow || bytes != entry.bytes)) {
    Refuse("{}: has {} bytes, which contradicts {} {}", name, entry.bytes, entry.dtype,
           Describe(entry.shape));
  }
  return entry;
}

// The format demands that the tensors cover the data exactly, with no overlap and no hole.
void RequireContiguous(const Header& header, int64_t data_bytes) {
  std::multimap<std::pair<int64_t, int64_t>, std::string> in_order;
  for (const auto& [name, entry] : header) in_order.insert({{entry.offset, entry.bytes}, name});
  int64_t end = 0;
  for (const auto& [span, name] : in_order) {
    if (span.first != end) {
      Refuse("{}: starts at {}, want {}; tensors overlap or leave a hole", name, span.first, end);
    }
    end += span.second;
  }
  if (end != data_bytes) {
    Refuse("the file {}: it has {} bytes of data, and its header describes {}",
           end > data_bytes ? "is truncated" : "is too long", data_bytes, end);
  }
}

}  // namespace

Header ReadHeader(std::istream& file) {
  const int64_t size = file.seekg(0, std::ios::end).tellg();
  uint64_t length = 0;
  if (!file.seekg(0).read(reinterpret_cast<char*>(&length), sizeof length)) {
    Refuse("the file is truncated: it has {} bytes", size);
  }
  if (length > kLargestHeader) {
    Refuse(
        "not a safetensors file: its header would have {} bytes; is it a pickle or a Git LFS "
        "pointer?",
        length);
  }
  const auto start = static_cast<int64_t>(sizeof length + length);
  if (start > size)
    Refuse("the file is truncated: it has {} bytes, and a header of {}", size, start);
  std::string text(length, '\0');
  file.read(text.data(), std::ssize(text));

  Header header;
  try {
    const json root = ParseStrictly(text);
    if (!root.is_object()) Refuse("the header is no JSON object");
    for (const auto& item : root.items()) {
      if (item.key() != "__metadata__") header[item.key()] = EntryOf(item.key(), item.value());
    }
  } catch (const json::exception& error) {
    Refuse("the header is malformed: {}", error.what());
  }
  RequireContiguous(header, size - start);
  for (auto& [name, entry] : header) entry.offset += start;
  return header;
}

Tensor LayoutOf(const std::string& name, const Entry& entry) {
  static const std::map<std::string, DType> types = {
      {"BF16", DType::kBF16}, {"F16", DType::kF16}, {"F32", DType::kF32}};
  if (!types.contains(entry.dtype)) {
    Refuse("{}: got {}, want BF16, F16 or F32; a quantised head must be converted first", name,
           entry.dtype);
  }
  return {types.at(entry.dtype), entry.shape};
}

}  // namespace lossd::checkpoint
