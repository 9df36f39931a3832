// `lossd status`.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "lossd/v1/service.pb.h"

namespace lossd {

// Prints what `fetch` returns, and gives the exit status. With `watch_seconds` it does so at that
// interval until the process is stopped, adds rates, and outlasts a server that is away.
int ShowStatus(const std::string& address, const std::function<v1::StatusResponse()>& fetch,
               std::optional<double> watch_seconds);

}  // namespace lossd
