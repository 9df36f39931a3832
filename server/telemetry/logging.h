// The server's log, on standard error, as text or as one JSON object a line.
#pragma once

#include <spdlog/common.h>

#include <string>
#include <utility>
#include <variant>
#include <vector>

namespace lossd {

// Makes spdlog's default logger. `level` is "debug", "info", "warning" or "error", and `format` is
// "text" or "json". Refuses anything else.
void SetUpLogging(const std::string& level, const std::string& format);

// A client's text, made safe for a terminal and for a gRPC status: ASCII without control
// characters, cut to `longest` of them.
std::string Printable(std::string text, size_t longest = 1024);

using LogFields = std::vector<std::pair<const char*, std::variant<std::string, double, int64_t>>>;

// Logs one line. The fields follow the message as key=value, or are keys of the JSON object.
void LogWithFields(spdlog::level::level_enum level, const std::string& message,
                   const LogFields& fields);

}  // namespace lossd
