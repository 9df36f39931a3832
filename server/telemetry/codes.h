// gRPC's names for status codes.
#pragma once

#include <array>
#include <optional>

#include "lossd/error.h"

namespace lossd {

// No code stands for success.
inline const char* StatusName(std::optional<Code> code) {
  static constexpr std::array kNames = {"OK",
                                        "CANCELLED",
                                        "UNKNOWN",
                                        "INVALID_ARGUMENT",
                                        "DEADLINE_EXCEEDED",
                                        "NOT_FOUND",
                                        "ALREADY_EXISTS",
                                        "PERMISSION_DENIED",
                                        "RESOURCE_EXHAUSTED",
                                        "FAILED_PRECONDITION",
                                        "ABORTED",
                                        "OUT_OF_RANGE",
                                        "UNIMPLEMENTED",
                                        "INTERNAL",
                                        "UNAVAILABLE",
                                        "DATA_LOSS",
                                        "UNAUTHENTICATED"};
  const size_t index = code ? static_cast<size_t>(*code) : 0;
  return index < kNames.size() ? kNames[index] : "UNKNOWN";
}

}  // namespace lossd
