// The `lossd` command.

#include <fmt/format.h>
#include <grpc/support/log.h>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <atomic>
#include <csignal>

#include "client/cpp/client.h"
#include "kernels/error.h"
#include "server/engine/size.h"
#include "server/rpc/server.h"

namespace lossd {
namespace {

constexpr int kSecondsToExit = 20;

struct ServeFlags {
  ServerOptions server;
  std::string device = "auto";
  std::string workspace;
  std::string log_level = "info";
};

int Serve(ServeFlags flags) {
  spdlog::set_default_logger(spdlog::stderr_color_mt("lossd"));
  spdlog::set_pattern("%Y-%m-%d %H:%M:%S.%e %^%l%$ %v");
  spdlog::set_level(spdlog::level::from_str(flags.log_level));
  gpr_set_log_function([](gpr_log_func_args* log) { spdlog::debug("grpc: {}", log->message); });

  // Blocked before any thread starts, so that only sigwait below sees them.
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);

  std::atomic<bool> failed = false;
  flags.server.device = ParseDevice(flags.device);
  if (!flags.workspace.empty())
    flags.server.workspace_bytes = ParseSize("--workspace", flags.workspace);
  flags.server.on_fatal = [&] {
    failed = true;
    kill(getpid(), SIGTERM);
  };
  {
    const Server server(flags.server);
    int received = 0;
    sigwait(&signals, &received);
    spdlog::log(failed ? spdlog::level::critical : spdlog::level::info,
                failed ? "the device has failed; exiting" : "shutting down");
    alarm(kSecondsToExit);  // gRPC waits for its handlers without a limit.
  }
  return failed ? 1 : 0;
}

int PrintStatus(const std::string& address) {
  const v1::StatusResponse status = Client::StatusOf(address);
  const auto line = [](const char* label, const auto& value) {
    fmt::print("{:<11}{}\n", label, value);
  };
  line("server", fmt::format("lossd {} at {}, up {:.0f} s", status.version(), address,
                             status.uptime_seconds()));
  line("device", fmt::format("{} ({})", status.device(), status.device_model()));
  line("kernels", fmt::format("{}", fmt::join(status.kernels(), ", ")));
  line("workspace", fmt::format("{} kept of {}", FormatSize(status.kept_bytes()),
                                FormatSize(status.workspace_bytes())));
  line("clients", status.leases());
  line("open steps", status.steps());
  line("forwards", status.forwards());
  line("heads", status.heads_size());
  for (const v1::Head& head : status.heads()) {
    const Tensor weight{static_cast<DType>(head.dtype()),
                        {head.shape().begin(), head.shape().end()}};
    fmt::print("  {}  version {}  {} {}  {}\n", head.id(), head.version(), NameOf(weight.dtype),
               Describe(weight.shape), FormatSize(weight.bytes()));
  }
  return 0;
}

int Main(int argc, char** argv) {
  CLI::App app("Computes an LLM's training loss, from hidden states to gradients.", "lossd");
  app.set_version_flag("--version", "lossd " LOSSD_VERSION);
  app.require_subcommand(1);

  ServeFlags flags;
  CLI::App* serve = app.add_subcommand("serve", "Run a server until SIGINT or SIGTERM");
  serve->add_option("--listen", flags.server.listen, "HOST:PORT (0 picks a port) or unix:PATH")
      ->capture_default_str();
  serve->add_option("--device", flags.device, "auto, cpu or cuda:N")->capture_default_str();
  serve->add_option("--workspace", flags.workspace,
                    "Most scratch memory, such as 4GiB [half the GPU; 5GiB on a CPU]");
  serve->add_flag("--insecure", flags.server.insecure,
                  "Allow listening beyond loopback, with no authentication or encryption");
  serve->add_option("--log-level", flags.log_level, "debug logs every call")
      ->check(CLI::IsMember({"debug", "info", "warning", "error"}))
      ->capture_default_str();

  std::string address = kDefaultAddress;
  CLI::App* status = app.add_subcommand("status", "Show what a server runs on and holds");
  status->add_option("address", address, "The server")
      ->envname("LOSSD_ADDRESS")
      ->capture_default_str();

  CLI11_PARSE(app, argc, argv);
  return *serve ? Serve(flags) : PrintStatus(address);
}

}  // namespace
}  // namespace lossd

int main(int argc, char** argv) {
  try {
    return lossd::Main(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "lossd: %s\n", error.what());
    return 1;
  }
}
