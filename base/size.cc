#include "base/size.h"

#include <cctype>
#include <charconv>
#include <cmath>
#include <string_view>

#include "base/fail.h"

namespace lossd {
namespace {

constexpr std::string_view kPrefixes = "KMGT";

// 0 if `unit`, in capitals, is none.
double BytesPer(std::string_view unit) {
  if (unit.empty() || unit == "B") return 1;
  const size_t index = kPrefixes.find(unit.front());
  unit.remove_prefix(1);
  if (index == std::string_view::npos) return 0;
  if (unit.empty() || unit == "I" || unit == "IB") return std::pow(1024, index + 1);
  return unit == "B" ? std::pow(1000, index + 1) : 0;
}

}  // namespace

int64_t ParseSize(const std::string& field, const std::string& text) {
  const char* end = text.data() + text.size();
  const char* start = text.data();
  while (start != end && std::isspace(static_cast<unsigned char>(*start)) != 0) ++start;
  double number = 0;
  std::string unit;
  for (const char* at = std::from_chars(start, end, number).ptr; at != end; ++at) {
    const auto letter = static_cast<unsigned char>(*at);
    if (std::isspace(letter) == 0) unit += static_cast<char>(std::toupper(letter));
  }
  const double bytes = number * BytesPer(unit);
  if (!(bytes >= 1 && bytes < 0x1p60)) {
    Refuse("{}: got '{}', want a size such as 512MiB or 4GiB", field, text);
  }
  return static_cast<int64_t>(bytes);
}

std::string FormatSize(int64_t bytes) {
  if (bytes < 1024) return fmt::format("{}B", bytes);
  double value = static_cast<double>(bytes) / 1024;
  size_t index = 0;
  for (; value >= 1024 && index + 1 < kPrefixes.size(); ++index) value /= 1024;
  return fmt::format("{:.4g}{}iB", value, kPrefixes[index]);
}

}  // namespace lossd
