#pragma once

#include <cstdio>
#include <cstdlib>
#include <string>

namespace lossd {

// A broken promise is a finding, as a crash is.
inline void Require(bool holds, const std::string& otherwise) {
  if (holds) return;
  std::fprintf(stderr, "finding: %s\n", otherwise.c_str());
  std::abort();
}

}  // namespace lossd
