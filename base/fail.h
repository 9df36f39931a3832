// Throws an Error with a formatted message.
#pragma once

#include <fmt/core.h>

#include <utility>

#include "lossd/error.h"

namespace lossd {

template <class... Args>
[[noreturn]] void Fail(Code code, fmt::format_string<Args...> format, Args&&... args) {
  throw Error(code, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
[[noreturn]] void Fail(Code code, Reason reason, fmt::format_string<Args...> format,
                       Args&&... args) {
  throw Error(code, fmt::format(format, std::forward<Args>(args)...), reason);
}

// For a caller's mistake. The message reads "field: got X, want Y".
template <class... Args>
[[noreturn]] void Refuse(fmt::format_string<Args...> format, Args&&... args) {
  Fail(Code::kInvalidArgument, format, std::forward<Args>(args)...);
}

}  // namespace lossd
