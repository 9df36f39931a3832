// `lossd status`.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "lossd/v1/service.pb.h"

namespace lossd {

using StatusFetcher = std::function<v1::StatusResponse(const std::string& address)>;

// Prints what `fetch` returns for each address, and gives the exit status. With `watch_seconds` it
// does so at that interval until the process is stopped, adds rates, and outlasts a server that is
// away.
int ShowStatus(const std::vector<std::string>& addresses, const StatusFetcher& fetch,
               std::optional<double> watch_seconds);

}  // namespace lossd
