// Shell patterns, for the names of tensors, settings and model types.
#pragma once

#include <fnmatch.h>

#include <algorithm>
#include <string>
#include <vector>

namespace lossd::checkpoint {

using Globs = std::vector<std::string>;

inline bool MatchesAny(const std::string& name, const Globs& globs) {
  return std::any_of(globs.begin(), globs.end(), [&](const std::string& glob) {
    return fnmatch(glob.c_str(), name.c_str(), 0) == 0;
  });
}

}  // namespace lossd::checkpoint
