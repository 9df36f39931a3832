#include "server/rpc/server.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <fmt/format.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/grpcpp.h>
#include <spdlog/spdlog.h>
#include <sys/file.h>
#include <unistd.h>

#include <charconv>
#include <cstring>
#include <filesystem>

#include "base/fail.h"
#include "base/size.h"
#include "server/rpc/listener.h"
#include "server/rpc/service.h"
#include "server/rpc/tls.h"
#include "server/shard/leader.h"

namespace lossd {
namespace {

constexpr std::string_view kUnix = "unix:";

std::optional<int> WholeNumber(std::string_view text) {
  int value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end() || value < 0) return std::nullopt;
  return value;
}

// The part before the port.
std::string CheckedHost(const ServerOptions& options) {
  const size_t colon = options.listen.rfind(':');
  const auto port =
      colon == std::string::npos ? std::nullopt : WholeNumber(options.listen.substr(colon + 1));
  if (!port || *port > 65535 || colon == 0) {
    Refuse("--listen: got '{}', want HOST:PORT or unix:PATH", options.listen);
  }
  std::string host = options.listen.substr(0, colon);
  in_addr ip{};
  const bool loopback =
      host == "localhost" || host == "[::1]" ||
      (inet_pton(AF_INET, host.c_str(), &ip) == 1 && ntohl(ip.s_addr) >> 24 == 127);
  const bool authenticated = !options.token_file.empty() || !options.tls_client_ca.empty();
  if (!loopback && !authenticated && !options.insecure) {
    Refuse(
        "--listen: got '{}', which other hosts could use without authentication; add --token-file "
        "or --tls-client-ca, or --insecure if the network is trusted",
        options.listen);
  }
  if (!loopback && !options.token_file.empty() && options.tls_cert.empty()) {
    spdlog::warn("without --tls-cert, tokens and tensors cross the network unencrypted");
  }
  return host;
}

std::string SocketPath(const std::string& address) {
  std::string path = address.substr(kUnix.size());
  if (path.starts_with("//")) path.erase(0, 2);
  if (path.empty()) Refuse("--listen: got '{}', want a path after unix:", address);
  return path;
}

void Configure(grpc::ServerBuilder& builder, const Capacity& capacity) {
  // Admission refuses streams before this is reached, but it does not see those of reflection.
  builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(static_cast<int>(capacity.threads)));
  // Otherwise a step starts and ends threads, each of which must first be attached to the GPU.
  builder.SetSyncServerOption(grpc::ServerBuilder::MAX_POLLERS, 8);
  builder.SetMaxReceiveMessageSize(wire::kMaxMessageBytes);
  // Clients ping during long calls, which by default would get them dropped.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 500);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_FRAME_SIZE, wire::kFrameBytes);
  // Frees the lease of a client whose host has vanished.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 60'000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 60'000);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
}

}  // namespace

// The Listener unlinks a Unix socket before it binds, even one that a live server is using.
class Server::SocketLock {
 public:
  explicit SocketLock(const std::string& address) {
    file_ = open((SocketPath(address) + ".lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (file_ >= 0 && flock(file_, LOCK_EX | LOCK_NB) == 0) return;
    const std::string cause = file_ < 0 ? std::strerror(errno) : "another server is using it";
    if (file_ >= 0) close(file_);
    Fail(Code::kUnavailable, "cannot listen on {}: {}", address, cause);
  }
  SocketLock(const SocketLock&) = delete;
  SocketLock& operator=(const SocketLock&) = delete;
  ~SocketLock() { close(file_); }

 private:
  int file_;
};

Device ParseDevice(const std::string& text) {
  if (text == "cpu") return {};
  if (text == "cuda") return {0};
  if (text == "auto") {
    const std::string problem = CudaProblem();
    if (problem.empty()) return {0};
    spdlog::warn("using the CPU: {}; --device cpu chooses that, and --no-cpu-fallback forbids it",
                 problem);
    return {};
  }
  const auto index = text.starts_with("cuda:") ? WholeNumber(text.substr(5)) : std::nullopt;
  if (!index) Refuse("--device: got '{}', want auto, cpu, cuda:N or a list of them", text);
  return {*index};
}

Server::Server(const ServerOptions& options)
    : address_(options.listen), drain_(options.drain_seconds), group_(options.group) {
  std::string host;
  std::string folder;
  if (address_.starts_with(kUnix)) {
    lock_ = std::make_unique<SocketLock>(address_);
    folder = std::filesystem::absolute(SocketPath(address_)).parent_path();
  } else {
    host = CheckedHost(options);
  }
  if (WantsTls(options)) tls_ = std::make_shared<TlsCredentials>(options);
  service_ = std::make_unique<Service>(options, folder, [this, on_fatal = options.on_fatal] {
    server_->GetHealthCheckService()->Shutdown();
    on_fatal();
  });
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  const Capacity& capacity = service_->state().capacity;
  Configure(builder, capacity);
  const std::shared_ptr acceptor = builder.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
      tls_ ? tls_ : grpc::InsecureServerCredentials());
  builder.RegisterService(service_.get());
  server_ = builder.BuildAndStart();
  if (!server_) Fail(Code::kInternal, "gRPC did not start; --log-level debug shows why");
  server_->GetHealthCheckService()->SetServingStatus(v1::Lossd::service_full_name(), true);
  WatchFiles(options);

  const Listener::Callbacks callbacks{
      .serve =
          [acceptor](int socket) {
            grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters connection;
            connection.fd = socket;
            acceptor->HandleNewConnection(&connection);
          },
      .on_refusal = [this] { service_->state().telemetry.CountRefusedConnection(); }};
  if (host.empty()) {
    listener_ = std::make_unique<Listener>(SocketPath(address_), callbacks);
  } else {
    listener_ =
        std::make_unique<Listener>(host, std::stoi(address_.substr(host.size() + 1)), callbacks);
    address_ = fmt::format("{}:{}", host, listener_->port());
  }
  // After all that can fail, as only the destructor takes it back.
  if (group_ != nullptr) {
    group_->watchdog().SetListener([this] { server_->GetHealthCheckService()->Shutdown(); });
  }

  const v1::StatusResponse status = service_->state().Describe(kEveryone);
  spdlog::info("lossd {} on {} ({}), kernels {}, workspace {}", status.version(), status.device(),
               status.device_model(), fmt::join(status.kernels(), ", "),
               FormatSize(status.workspace_bytes()));
  if (group_ != nullptr) spdlog::info("the vocabulary is sharded over {} ranks", group_->size());
  if (capacity.clients < options.limits.leases) {
    spdlog::warn("the limit on {} allows only {} connected clients", capacity.clients_bound,
                 capacity.clients);
  }
  spdlog::info("listening on {}", address_);
}

void Server::WatchFiles(const ServerOptions& options) {
  ServerState& state = service_->state();
  const auto watch = [&](const char* what, const std::vector<FileWatcher::File>& files,
                         std::function<bool(const FileWatcher::Texts&)> apply) {
    const auto report = [&state, what](bool rejected) {
      state.telemetry.SetRejected(what, rejected);
    };
    watchers_.push_back(std::make_unique<FileWatcher>(
        what, files, FileWatcher::Callbacks{std::move(apply), report}));
  };
  if (tls_) watch("certificates", tls_->files(), std::bind_front(&TlsCredentials::Renew, tls_));
  if (const std::string& path = options.token_file; !path.empty()) {
    watch("tokens", {{"--token-file", path}}, [&state, path](const FileWatcher::Texts& texts) {
      return state.ReplaceTokens(ParseTokenFile(path, texts.front()));
    });
  }
}

Server::~Server() {
  using std::chrono::system_clock;
  if (group_ != nullptr) group_->watchdog().SetListener(nullptr);
  server_->GetHealthCheckService()->Shutdown();
  // Lease streams never end by themselves, so gRPC's own wait would always run to its deadline.
  service_->dispatcher().Drain(system_clock::now() +
                               std::chrono::duration_cast<std::chrono::milliseconds>(drain_));
  listener_.reset();
  server_->Shutdown(system_clock::now() + std::chrono::milliseconds(100));
}

}  // namespace lossd
