#include "server/store/checkpoint/spec.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <filesystem>

#include "base/fail.h"

namespace lossd::checkpoint {
namespace {

bool Exists(const std::string& path) {
  std::error_code too_long;
  return std::filesystem::exists(path, too_long);
}

std::string Trimmed(const std::string& text) {
  const size_t first = text.find_first_not_of(' ');
  if (first == std::string::npos) return "";
  return text.substr(first, text.find_last_not_of(' ') + 1 - first);
}

template <class T>
T ParsePositive(const std::string& key, const std::string& text, const char* want) {
  T value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || !std::isfinite(value) ||
      value <= 0) {
    Refuse("head: {}: got '{}', want {}", key, text, want);
  }
  return value;
}

// Applies one KEY=VALUE. Returns false if KEY is not that of an override.
bool ParseOverride(const std::string& text, Overrides& overrides) {
  const size_t equals = text.find('=');
  if (equals == std::string::npos) return false;
  std::string key = Trimmed(text.substr(0, equals));
  std::replace(key.begin(), key.end(), '-', '_');
  const std::string value = Trimmed(text.substr(equals + 1));
  const auto set = [&](auto& field, auto number) {
    if (field) Refuse("head: got {} twice, want it once", key);
    field = number;
  };
  if (key == "logit_scale") {
    set(overrides.logit_scale, ParsePositive<double>(key, value, "a number above 0, such as 0.5"));
  } else if (key == "softcap") {
    const bool none = value == "none" || value == "None";
    set(overrides.softcap,
        none ? 0 : ParsePositive<double>(key, value, "a number above 0 or none"));
  } else if (key == "vocab_size") {
    set(overrides.vocab_size, ParsePositive<int64_t>(key, value, "a whole number above 0"));
  } else {
    return false;
  }
  return true;
}

}  // namespace

HeadSpec ParseHeadSpec(const std::string& text) {
  const size_t equals = text.find('=');
  if (equals == std::string::npos || equals == 0 || equals + 1 == text.size()) {
    Refuse("head: got '{}', want NAME=PATH or NAME=PATH#TENSOR", text);
  }
  HeadSpec spec;
  spec.name = text.substr(0, equals);
  std::string& path = spec.path = text.substr(equals + 1);

  // Overrides come off the end, one by one.
  while (!Exists(path)) {
    const size_t comma = path.rfind(',');
    const size_t hash = path.rfind('#');
    if (hash != std::string::npos && (comma == std::string::npos || comma < hash)) {
      spec.tensor = path.substr(hash + 1);
      path.resize(hash);
      if (comma == std::string::npos || Exists(path)) break;
      Refuse("{}: cannot be read: no such file; #TENSOR goes before any overrides", path);
    }
    if (comma == std::string::npos) break;
    const std::string last = path.substr(comma + 1);
    if (!ParseOverride(last, spec.overrides)) {
      Refuse(
          "head: got '{}', want a path that exists, or logit_scale=X, softcap=X or vocab_size=N "
          "in place of '{}'",
          path, last);
    }
    path = Trimmed(path.substr(0, comma));
  }
  return spec;
}

}  // namespace lossd::checkpoint
