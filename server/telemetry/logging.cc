#include "server/telemetry/logging.h"

#include <fmt/chrono.h>
#include <spdlog/formatter.h>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <atomic>
#include <nlohmann/json.hpp>

#include "base/fail.h"

namespace lossd {
namespace {

using Json = nlohmann::ordered_json;

std::atomic<bool> as_json = false;
// spdlog has no fields, but formats a line on the thread that logs it.
thread_local const LogFields* current_fields = nullptr;

std::string Dump(const Json& json) {
  return json.dump(-1, ' ', true, Json::error_handler_t::replace);
}

Json ToJson(const LogFields::value_type::second_type& value) {
  return std::visit([](const auto& held) { return Json(held); }, value);
}

class JsonFormatter : public spdlog::formatter {
 public:
  void format(const spdlog::details::log_msg& message, spdlog::memory_buf_t& out) override {
    const auto since = message.time.time_since_epoch();
    const int64_t ms = std::chrono::duration_cast<std::chrono::milliseconds>(since).count();
    const auto level = spdlog::level::to_string_view(message.level);
    Json line = {{"time", fmt::format("{:%FT%T}.{:03}Z", fmt::gmtime(ms / 1000), ms % 1000)},
                 {"level", std::string(level.begin(), level.end())},
                 {"message", std::string(message.payload.begin(), message.payload.end())}};
    if (current_fields != nullptr) {
      for (const auto& [key, value] : *current_fields) line[key] = ToJson(value);
    }
    out.append(Dump(line) + "\n");
  }

  std::unique_ptr<spdlog::formatter> clone() const override {
    return std::make_unique<JsonFormatter>();
  }
};

}  // namespace

void SetUpLogging(const std::string& level, const std::string& format) {
  if (level != "debug" && level != "info" && level != "warning" && level != "error") {
    Refuse("--log-level: got '{}', want debug, info, warning or error", Printable(level));
  }
  if (format != "text" && format != "json") {
    Refuse("--log-format: got '{}', want text or json", Printable(format));
  }
  auto logger = std::make_shared<spdlog::logger>(
      "lossd", std::make_shared<spdlog::sinks::stderr_color_sink_mt>());
  as_json = format == "json";
  if (as_json) {
    logger->set_formatter(std::make_unique<JsonFormatter>());
  } else {
    logger->set_pattern("%Y-%m-%d %H:%M:%S.%e %^%l%$ %v");
  }
  logger->set_level(spdlog::level::from_str(level));
  spdlog::set_default_logger(std::move(logger));
}

std::string Printable(std::string text, size_t longest) {
  if (text.size() > longest) text = text.substr(0, longest) + "...";
  std::replace_if(
      text.begin(), text.end(), [](char c) { return c < ' ' || c > '~'; }, '?');
  return text;
}

void LogWithFields(spdlog::level::level_enum level, const std::string& message,
                   const LogFields& fields) {
  if (as_json) {
    current_fields = &fields;
    spdlog::log(level, "{}", message);
    current_fields = nullptr;
    return;
  }
  std::string line = message;
  for (const auto& [key, value] : fields) {
    const auto* text = std::get_if<std::string>(&value);
    const bool bare = text != nullptr && text->find_first_of(" =\"") == std::string::npos;
    line += fmt::format(" {}={}", key, bare ? *text : Dump(ToJson(value)));
  }
  spdlog::log(level, "{}", line);
}

}  // namespace lossd
