// `lossd serve`.

#include <grpc/grpc.h>
#include <grpc/support/log.h>
#include <malloc.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <atomic>
#include <csignal>

#include "base/fail.h"
#include "base/files.h"
#include "base/size.h"
#include "server/cli/commands.h"
#include "server/cli/config.h"
#include "server/cli/host.h"
#include "server/rpc/self_test.h"
#include "server/rpc/server.h"
#include "server/store/checkpoint/spec.h"
#include "server/telemetry/logging.h"

namespace lossd {
namespace {

// After the drain.
constexpr int kSecondsToExit = 5;

struct Flags {
  ServerOptions server;
  GroupFlags group;
  std::string config;
  std::string device = "auto";
  bool no_cpu_fallback = false;
  std::string log_level = "info";
  std::string log_format = "text";
};

template <class Target>
void AddSize(CLI::App& command, const std::string& flag, Target& target, const std::string& help) {
  command
      .add_option_function<std::string>(
          flag, [&target, flag](const std::string& text) { target = ParseSize(flag, text); }, help)
      ->type_name("SIZE");
}

template <class Number>
void AddNumber(CLI::App& command, const std::string& flag, Number& target, const std::string& help,
               const std::string& by_default = "") {
  const auto set = [&target, flag](const Number& value) {
    if (!(value > 0 && value < 1e12)) Refuse("{}: got {}, want a number above 0", flag, value);
    target = value;
  };
  command.add_option_function<Number>(
      flag, set,
      fmt::format("{} [{}]", help, by_default.empty() ? fmt::to_string(target) : by_default));
}

void AddFlags(CLI::App& serve, Flags& flags) {
  ServerOptions& server = flags.server;
  serve.add_option("--config", flags.config, "A TOML file with these flags' names as keys");
  serve.add_option("--listen,--address", server.listen, "HOST:PORT (0 picks a port) or unix:PATH")
      ->capture_default_str();
  serve.add_option("--device", flags.device, "auto, cpu or cuda:N; a list shards the vocabulary")
      ->capture_default_str();
  serve.add_flag("--no-cpu-fallback", flags.no_cpu_fallback, "auto fails without a working GPU");
  serve
      .add_option("--head", server.heads,
                  std::string("Load a named head: ") + checkpoint::kHeadSpecSyntax)
      ->allow_extra_args(false);
  AddSize(serve, "--workspace", server.workspace_bytes,
          "Most scratch memory, such as 4GiB [half the GPU; 5GiB on a CPU]");
  AddSize(serve, "--cache", server.cache_bytes, "Most memory for idle weights [a quarter of it]");
  AddNumber(serve, "--drain-seconds", server.drain_seconds, "For calls in flight at SIGTERM");

  serve.option_defaults()->group("Access");
  serve.add_option("--token-file", server.token_file, "One token a line, or TOKEN tenant=NAME");
  serve.add_option("--tls-cert", server.tls_cert, "The server's certificate chain, in PEM form");
  serve.add_option("--tls-key", server.tls_key, "Its key");
  serve.add_option("--tls-client-ca", server.tls_client_ca, "Require client certificates from it");
  serve.add_flag("--insecure", server.insecure, "Listen beyond loopback without authentication");

  serve.option_defaults()->group("Sharding");
  GroupFlags& group = flags.group;
  serve.add_option("--rendezvous", group.rendezvous, "HOST:PORT where rank 0 awaits other hosts")
      ->envname("LOSSD_RENDEZVOUS");
  serve.add_option("--world-size", group.world_size, "Ranks on all hosts [this host's devices]")
      ->envname("LOSSD_WORLD_SIZE");
  serve.add_option("--rank", group.rank, "The rank of this host's first device [0]")
      ->envname("LOSSD_RANK");
  serve.add_option("--group-secret-file", group.secret_file, "A text that all hosts must have");
  AddNumber(serve, "--join-seconds", group.join_seconds, "For all ranks to join");
  AddNumber(serve, "--rank-timeout-seconds", group.timeout_seconds, "Then a silent rank is lost");

  serve.option_defaults()->group("Limits");
  Limits& limits = server.limits;
  AddNumber(serve, "--max-tokens", limits.tokens, "Positions in a request");
  AddNumber(serve, "--max-hidden", limits.hidden, "Hidden size");
  AddNumber(serve, "--max-vocab", limits.vocab, "Vocabulary size");
  AddSize(serve, "--max-request-size", limits.request_bytes,
          "A request's tensors [half the memory]");
  AddSize(serve, "--max-tenant-size", limits.tenant_bytes, "All of a tenant's [3/4 of the memory]");
  AddSize(serve, "--max-shared-size", limits.shared_bytes,
          "A tenant's shared memory [as much again]");
  AddNumber(serve, "--max-heads", limits.heads, "A tenant's named heads");
  AddNumber(serve, "--max-leases", limits.leases, "A tenant's connected clients");
  AddNumber(serve, "--max-steps", limits.steps, "A client's steps that wait for Backward");
  AddNumber(serve, "--max-queue", limits.queue, "A tenant's calls under way");
  AddNumber(serve, "--max-streams", limits.streams, "A tenant's open streams", "4096 or more");

  serve.option_defaults()->group("Metrics and logs");
  TelemetryOptions& telemetry = server.telemetry;
  serve.add_option("--metrics-listen", telemetry.listen,
                   fmt::format("HOST:PORT for /metrics, or off [{}]", kDefaultMetricsAddress));
  AddNumber(serve, "--max-runs", telemetry.max_runs, "Runs with series of their own");
  AddNumber(serve, "--run-idle-seconds", telemetry.run_idle_seconds, "Then a run is dropped");
  serve.add_option("--slow-seconds", telemetry.slow_seconds, "A longer call is logged")
      ->capture_default_str();
  serve.add_option("--log-level", flags.log_level, "debug logs every call")
      ->check(CLI::IsMember({"debug", "info", "warning", "error"}))
      ->capture_default_str();
  serve.add_option("--log-format", flags.log_format)
      ->check(CLI::IsMember({"text", "json"}))
      ->capture_default_str();
}

// A flag on the command line wins over its key.
void ApplyConfig(CLI::App& serve, const std::string& path) {
  const std::string text = ReadFile("--config", path);
  int line = 0;
  try {
    for (const Setting& setting : ParseSettings(text)) {
      line = setting.line;
      CLI::Option* option = serve.get_option_no_throw("--" + setting.flag);
      if (option == nullptr || setting.flag == "config" || setting.flag == "help") {
        Refuse("unknown key '{}'; the keys are the flags of `lossd serve --help`", setting.flag);
      }
      if (option->count() > 0 || setting.values.empty()) continue;
      for (const std::string& value : setting.values) option->add_result(value);
      option->run_callback();
    }
  } catch (const std::runtime_error& error) {
    Refuse("--config: {}: {}{}", path, line == 0 ? "" : fmt::format("line {}: ", line),
           error.what());
  }
}

// gRPC waits for its handlers without a limit, and they may wait for a GPU that others keep busy.
// Every call has had its answer or its error by then, and the system frees what is left.
void ExitAfter(double seconds, int status) {
  std::thread([deadline = shard::SecondsFromNow(seconds), status] {
    std::this_thread::sleep_until(deadline);
    constexpr std::string_view kNote = "lossd: cleaning up takes too long; exiting without it\n";
    // The logger may have been destroyed.
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kNote.data(), kNote.size());
    _exit(status);
  }).detach();
}

int ServeUntilSignal(ServerOptions options, const sigset_t& signals) {
  // Never undone: once a write has had to wait, gRPC's last shutdown sits out a poll of ten
  // seconds.
  grpc_init();
  std::atomic<bool> failed = false;
  options.on_fatal = [&] {
    failed = true;
    kill(getpid(), SIGTERM);
  };
  {
    const Server server(options);
    int received = 0;
    sigwait(&signals, &received);
    spdlog::log(failed ? spdlog::level::critical : spdlog::level::info,
                failed ? "the device has failed; exiting" : "shutting down");
    ExitAfter(options.drain_seconds + kSecondsToExit, failed ? 1 : 0);
  }
  return failed ? 1 : 0;
}

int Serve(Flags flags) {
  SetUpLogging(flags.log_level, flags.log_format);
  gpr_set_log_function([](gpr_log_func_args* log) { spdlog::debug("grpc: {}", log->message); });
  // Otherwise each chunk's buffer may be mapped and faulted in afresh.
  mallopt(M_MMAP_THRESHOLD, 8 << 20);
  mallopt(M_TRIM_THRESHOLD, 16 << 20);
  // Each arena but the first keeps up to that much for good, and there would be eight a core.
  mallopt(M_ARENA_MAX, 3);
  FitProcessToSystem();
  // Tools send it after they have renewed a file. The server notices that by itself.
  if (!flags.server.token_file.empty() || !flags.server.tls_cert.empty())
    std::signal(SIGHUP, SIG_IGN);

  // Blocked before any thread starts, so that only sigwait sees them.
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);

  if (flags.device == "auto" && flags.no_cpu_fallback) flags.device = "cuda:0";
  const std::vector<Device> devices = ParseDevices(flags.device);
  SelfTest(devices.front());  // Each rank is a process that comes by here.
  flags.server.device = devices.front();
  if (!Shards(flags.group, devices)) return ServeUntilSignal(flags.server, signals);

  Host host(flags.group, devices,
            {"--log-level=" + flags.log_level, "--log-format=" + flags.log_format,
             fmt::format("--drain-seconds={}", flags.server.drain_seconds)},
            flags.server.allocator);
  if (!host.leads()) host.Follow(flags.server.drain_seconds);
  try {
    flags.server.group = &host.Lead();
    host.Exit(ServeUntilSignal(flags.server, signals));
  } catch (const std::exception& error) {
    spdlog::critical("{}", Printable(error.what()));
    host.Exit(1);
  }
}

}  // namespace

void AddServe(CLI::App& app, int& status, Allocator* allocator) {
  const auto flags = std::make_shared<Flags>();
  flags->server.allocator = allocator;
  CLI::App* serve = app.add_subcommand("serve", "Run a server until SIGINT or SIGTERM");
  AddFlags(*serve, *flags);
  serve->final_callback([serve, flags, &status] {
    if (!flags->config.empty()) ApplyConfig(*serve, flags->config);
    status = Serve(*flags);
  });
}

}  // namespace lossd
