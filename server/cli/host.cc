#include "server/cli/host.h"

#include <spdlog/spdlog.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <set>

#include "base/fail.h"
#include "base/files.h"
#include "server/rpc/server.h"
#include "server/shard/follower.h"

namespace lossd {
namespace {

constexpr const char* kSecretVariable = "LOSSD_GROUP_SECRET";
constexpr size_t kShortestSecret = 16;
constexpr int kMostRanks = 1024;
// How long the leader stays up after losing a rank, so that calls and health probes learn the
// cause.
constexpr double kLingerSeconds = 2;

bool StopRequested() {
  sigset_t pending;
  sigpending(&pending);
  return sigismember(&pending, SIGINT) == 1 || sigismember(&pending, SIGTERM) == 1;
}

std::string SecretOf(const GroupFlags& flags) {
  if (flags.rendezvous.empty()) {
    const std::string bytes = shard::RandomBytes();
    return fmt::format("{:02x}", fmt::join(std::vector<uint8_t>(bytes.begin(), bytes.end()), ""));
  }
  const char* variable = std::getenv(kSecretVariable);
  if (flags.secret_file.empty() && variable == nullptr) {
    Refuse("--group-secret-file: got none, want one with --rendezvous, the same on every host");
  }
  std::string secret =
      flags.secret_file.empty() ? variable : ReadFile("--group-secret-file", flags.secret_file);
  if (secret.starts_with("\xEF\xBB\xBF")) secret.erase(0, 3);
  CLI::detail::trim(secret);
  if (secret.size() < kShortestSecret || secret.find('\0') != std::string::npos) {
    Refuse(
        "--group-secret-file: want a text of at least {} characters, as from `openssl rand -hex "
        "32`",
        kShortestSecret);
  }
  return secret;
}

shard::Options OptionsOf(const GroupFlags& flags, const std::vector<Device>& devices) {
  const int here = std::ssize(devices);
  const int size = flags.world_size.value_or(here);
  const int rank = flags.rank.value_or(0);
  if (size < here || size > kMostRanks) {
    Refuse("--world-size: got {}, want {} (this host's devices) to {}", size, here, kMostRanks);
  }
  if (rank < 0 || rank > size - here) {
    Refuse("--rank: got {}, want 0 to {} for {} of {} ranks", rank, size - here, here, size);
  }
  if (size > here && flags.rendezvous.empty()) {
    Refuse("--rendezvous: got none, want HOST:PORT of rank 0, as some ranks are on other hosts");
  }
  return {.rank = rank,
          .size = size,
          .device = devices.front(),
          .rendezvous = flags.rendezvous.empty() ? "127.0.0.1:0" : flags.rendezvous,
          .secret = SecretOf(flags),
          .join_seconds = flags.join_seconds,
          .timeout_seconds = flags.timeout_seconds};
}

}  // namespace

std::vector<Device> ParseDevices(const std::string& text) {
  if (text.find(',') == std::string::npos) return {ParseDevice(text)};
  std::vector<Device> devices;
  for (size_t begin = 0; begin <= text.size();) {
    const size_t end = std::min(text.find(',', begin), text.size());
    const std::string name = CLI::detail::trim_copy(text.substr(begin, end - begin));
    if (name != "auto") devices.push_back(ParseDevice(name));
    if (name == "auto" || devices.back().is_cpu() != devices.front().is_cpu()) {
      Refuse("--device: got '{}', want a list of GPUs by number, or of CPUs alone", text);
    }
    begin = end + 1;
  }
  return devices;
}

Host::Host(const GroupFlags& flags, const std::vector<Device>& devices,
           const std::vector<std::string>& passed_on, Allocator* allocator)
    : options_(OptionsOf(flags, devices)) {
  options_.allocator = allocator;
  options_.while_joining = [this] {
    if (StopRequested()) Exit(0);
    const MutexLock lock(mutex_);
    processes_.Check();
  };
  options_.on_lost = [this] {
    lost_ = true;
    std::thread([this] {
      if (leads()) std::this_thread::sleep_until(shard::SecondsFromNow(kLingerSeconds));
      Exit(1);
    }).detach();
  };
  std::signal(SIGPIPE, SIG_IGN);
  if (leads()) {
    listener_ = shard::Link::Listen(options_.rendezvous);
    options_.rendezvous = listener_.address();
    const auto loopback = [](const std::string& address) { return address.starts_with("127."); };
    if (!flags.rendezvous.empty() && loopback(options_.rendezvous) && !loopback(flags.rendezvous)) {
      spdlog::warn(
          "--rendezvous: here {} means loopback, which other hosts cannot reach; give this host's "
          "address",
          flags.rendezvous);
    }
    if (!flags.rendezvous.empty()) {
      spdlog::info("waiting for {} ranks at {}", options_.size, options_.rendezvous);
    }
  }

  if (flags.rendezvous.empty()) setenv("NCCL_SOCKET_IFNAME", "lo", /*overwrite=*/0);
  // NCCL refuses two ranks on one GPU, unless they seem to be on different hosts.
  const bool shared = std::set(devices.begin(), devices.end()).size() < devices.size();
  const auto host_id = [](int rank) { return fmt::format("lossd-rank-{}", rank); };
  if (shared && !devices.front().is_cpu()) {
    spdlog::warn("ranks that share a GPU take turns on it, which is of use only for tests");
    setenv("NCCL_HOSTID", host_id(options_.rank).c_str(), /*overwrite=*/1);
    setenv("NCCL_IB_DISABLE", "1", /*overwrite=*/0);
  }
  for (int i = 1; i < std::ssize(devices); ++i) {
    std::vector<std::string> arguments = {
        "serve",
        "--device=" + devices[i].name(),
        fmt::format("--rank={}", options_.rank + i),
        fmt::format("--world-size={}", options_.size),
        "--rendezvous=" + options_.rendezvous,
        fmt::format("--join-seconds={}", options_.join_seconds),
        fmt::format("--rank-timeout-seconds={}", options_.timeout_seconds)};
    arguments.insert(arguments.end(), passed_on.begin(), passed_on.end());
    std::vector<std::pair<std::string, std::string>> environment = {
        {kSecretVariable, options_.secret}};
    if (shared) environment.emplace_back("NCCL_HOSTID", host_id(options_.rank + i));
    processes_.Start(arguments, environment);
  }
}

shard::Leader& Host::Lead() {
  return leader_.emplace(std::exchange(listener_, shard::Link()), options_);
}

void Host::Follow(double drain_seconds) {
  // A terminal or a service manager signals all ranks at once, and the leader has calls to finish.
  std::thread([this, drain_seconds] {
    while (!StopRequested()) std::this_thread::sleep_until(shard::SecondsFromNow(0.1));
    std::this_thread::sleep_until(shard::SecondsFromNow(drain_seconds + 1));
    Exit(0);
  }).detach();
  try {
    shard::Follow(options_);
  } catch (const std::exception& error) {
    if (!lost_) spdlog::critical("rank {}: {}", options_.rank, error.what());
    Exit(1);
  }
  Exit(0);
}

void Host::Exit(int status) {
  const MutexLock lock(mutex_);
  if (lost_) status = 1;
  const bool clean = status == 0 && leader_;
  if (clean) leader_->watchdog().Shutdown();
  processes_.End(shard::SecondsFromNow(clean ? 5 : 0));
  spdlog::default_logger()->flush();
  _exit(status);
}

}  // namespace lossd
