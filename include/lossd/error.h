// The exceptions that lossd throws.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

namespace lossd {

// The values are gRPC's, so a code crosses the wire unchanged.
enum class Code {
  kCancelled = 1,
  kInvalidArgument = 3,
  kDeadlineExceeded = 4,
  kNotFound = 5,
  kPermissionDenied = 7,
  kResourceExhausted = 8,
  kFailedPrecondition = 9,
  kUnimplemented = 12,
  kInternal = 13,
  kUnavailable = 14,
  kDataLoss = 15,  // The device is broken until the process restarts.
  kUnauthenticated = 16,
};

// Tells apart the failures of one code that call for different recoveries. The values are those of
// ErrorReason in service.proto, which explains each.
enum class Reason {
  kNone = 0,
  kOverloaded = 1,
  kLeaseNotFound = 2,
  kNamedHeadNotFound = 3,
  kAccumulatorNotFound = 4,
  kTransportUnusable = 5,
};

class __attribute__((visibility("default"))) Error : public std::runtime_error {
 public:
  // A longer message loses its middle. The start names the field, and the end says what was wanted.
  static constexpr size_t kMaxTextBytes = 1024;

  Error(Code code, const std::string& message, Reason reason = Reason::kNone)
      : std::runtime_error(Shorten(message)), code_(code), reason_(reason) {}

  Code code() const { return code_; }
  Reason reason() const { return reason_; }
  // Whether the text starts with this field or limit.
  bool about(const std::string& field) const {
    return std::string(what()).starts_with(field + ":");
  }
  // The server is busy, and the call has had no effect.
  bool overloaded() const { return reason_ == Reason::kOverloaded; }

 private:
  // Huge words are cut first: they are values that a caller sent, and the cause lies between them.
  static std::string Shorten(std::string_view text) {
    if (text.size() <= kMaxTextBytes) return std::string(text);
    std::string words;
    while (!text.empty()) {
      const size_t space = text.find(' ');
      const std::string_view word = space == text.npos ? text : text.substr(0, space + 1);
      words += CutMiddle(word, kMaxTextBytes / 4);
      text.remove_prefix(word.size());
    }
    return CutMiddle(words, kMaxTextBytes);
  }

  // At most `bytes` of the text, with "..." for what is left out. Splits no UTF-8 character.
  static std::string CutMiddle(std::string_view text, size_t bytes) {
    if (text.size() <= bytes) return std::string(text);
    const auto inside_character = [&](size_t at) { return (text[at] & 0xC0) == 0x80; };
    size_t head = (bytes - 3) / 2;
    size_t tail = text.size() - head;
    while (head > 0 && inside_character(head)) --head;
    while (tail < text.size() && inside_character(tail)) ++tail;
    return std::string(text.substr(0, head)).append("...").append(text.substr(tail));
  }

  Code code_;
  Reason reason_;
};

// An allocation failed. The engine answers by trying again with less.
class __attribute__((visibility("default"))) OutOfMemory : public Error {
 public:
  explicit OutOfMemory(const std::string& message) : Error(Code::kResourceExhausted, message) {}
};

}  // namespace lossd
