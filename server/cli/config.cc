#include "server/cli/config.h"

#include <toml++/toml.h>

#include <algorithm>

#include "base/fail.h"

namespace lossd {
namespace {

std::string TextOf(const std::string& flag, const toml::node& node) {
  if (const auto* text = node.as_string()) return text->get();
  if (const auto* whole = node.as_integer()) return std::to_string(whole->get());
  if (const auto* number = node.as_floating_point()) return fmt::format("{}", number->get());
  if (const auto* truth = node.as_boolean()) return truth->get() ? "true" : "false";
  Refuse("line {}: {}: want text, a number, true or false", node.source().begin.line, flag);
}

// A head's own table, as the part of --head that follows "NAME=".
std::string HeadText(const toml::table& head) {
  const toml::node* path = head.get("path");
  if (path == nullptr) Refuse("line {}: head: got no path, want one", head.source().begin.line);
  std::string text = TextOf("path", *path);
  if (const toml::node* tensor = head.get("tensor")) text += "#" + TextOf("tensor", *tensor);
  for (const auto& [key, value] : head) {
    if (key == "path" || key == "tensor") continue;
    text += fmt::format(",{}={}", key.str(), TextOf(std::string(key.str()), value));
  }
  return text;
}

std::vector<std::string> ValuesOf(const std::string& flag, const toml::node& node) {
  std::vector<std::string> values;
  if (const toml::array* list = node.as_array()) {
    for (const toml::node& item : *list) values.push_back(TextOf(flag, item));
  } else if (node.is_table() && flag == "head") {
    for (const auto& [name, head] : *node.as_table()) {
      values.push_back(std::string(name.str()) + "=" +
                       (head.is_table() ? HeadText(*head.as_table()) : TextOf(flag, head)));
    }
  } else if (node.is_table()) {
    Refuse("line {}: got the table [{}], want the flags' names as plain keys",
           node.source().begin.line, flag);
  } else {
    values.push_back(TextOf(flag, node));
  }
  return values;
}

}  // namespace

std::vector<Setting> ParseSettings(std::string_view text) {
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    Refuse("got UTF-16, want the file saved as UTF-8");
  }
  toml::table table;
  try {
    table = toml::parse(text);
  } catch (const toml::parse_error& error) {
    Refuse("line {}: {}; text, such as \"4GiB\", needs quotes", error.source().begin.line,
           error.description());
  }
  std::vector<Setting> settings;
  for (const auto& [key, node] : table) {
    std::string flag(key.str());
    std::replace(flag.begin(), flag.end(), '_', '-');
    settings.push_back({flag, ValuesOf(flag, node), static_cast<int>(key.source().begin.line)});
  }
  std::sort(settings.begin(), settings.end(),
            [](const Setting& a, const Setting& b) { return a.line < b.line; });
  for (auto each = settings.begin(); each != settings.end(); ++each) {
    const auto same = [&](const Setting& other) { return other.flag == each->flag; };
    if (std::any_of(settings.begin(), each, same))
      Refuse("line {}: repeats {}", each->line, each->flag);
  }
  return settings;
}

}  // namespace lossd
