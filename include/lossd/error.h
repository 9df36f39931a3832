// The exceptions that lossd throws.
#pragma once

#include <stdexcept>
#include <string>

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

class __attribute__((visibility("default"))) Error : public std::runtime_error {
 public:
  Error(Code code, const std::string& message) : std::runtime_error(message), code_(code) {}
  Code code() const { return code_; }
  // Whether the text starts with this field or limit.
  bool about(const std::string& field) const {
    return std::string(what()).starts_with(field + ":");
  }
  // The server is busy, and the call has had no effect.
  bool overloaded() const { return code_ == Code::kResourceExhausted && about("overloaded"); }

 private:
  Code code_;
};

// An allocation failed. The engine answers by trying again with less.
class __attribute__((visibility("default"))) OutOfMemory : public Error {
 public:
  explicit OutOfMemory(const std::string& message) : Error(Code::kResourceExhausted, message) {}
};

}  // namespace lossd
