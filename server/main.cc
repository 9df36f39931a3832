// The `lossd` command.

#include "server/cli/commands.h"
#include "server/telemetry/logging.h"

int main(int argc, char** argv) {
  try {
    CLI::App app("Computes an LLM's training loss, from hidden states to gradients.", "lossd");
    app.set_version_flag("--version", "lossd " LOSSD_VERSION);
    app.require_subcommand(1);
    int status = 0;
    lossd::AddServe(app, status);
    lossd::AddClientCommands(app, status);
    CLI11_PARSE(app, argc, argv);
    return status;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "lossd: %s\n", lossd::Printable(error.what()).c_str());
    return 1;
  }
}
