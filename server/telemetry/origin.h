// Who sent a step.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace lossd {

struct Origin {
  // Tenants may share a run's name, but must not see each other's token ids.
  int tenant = 0;
  std::optional<int64_t> rank = {};
  std::string request_id = {};  // may hold anything that a client sent
};

}  // namespace lossd
