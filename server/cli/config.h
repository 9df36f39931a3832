// The TOML file of `lossd serve --config`.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace lossd {

// One key, as the flag of that name would have it.
struct Setting {
  std::string flag;  // without dashes in front
  std::vector<std::string> values;
  int line;
};

// Keys may have _ for -. A list gives several values, and the table `[head]` gives NAME=PATH for
// each of its keys; so does `[head.NAME]`, from `path`, `tensor` and the overrides. Refuses
// anything else, with the line.
std::vector<Setting> ParseSettings(std::string_view text);

}  // namespace lossd
