// The subcommands of `lossd`. Each adds its flags, and sets `status` when it has run.
#pragma once

#include <CLI/CLI.hpp>

namespace lossd {

class Allocator;

void AddServe(CLI::App& app, int& status, Allocator* allocator = nullptr);
// Those that call a server: `status` and `heads`.
void AddClientCommands(CLI::App& app, int& status);

}  // namespace lossd
