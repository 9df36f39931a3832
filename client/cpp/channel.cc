#include "client/cpp/channel.h"

#include <grpc/grpc.h>
#include <sys/un.h>

#include <algorithm>
#include <mutex>

#include "base/fail.h"
#include "base/files.h"
#include "client/cpp/forks.h"
#include "wire/tensors.h"

namespace lossd {
namespace {

std::string ReadPem(const char* field, const std::string& path) {
  if (path.empty()) return "";
  std::string text = ReadFile(field, path);
  if (text.find("-----BEGIN") == std::string::npos) {
    Refuse("{}: got {}, want a PEM file", field, path);
  }
  return text;
}

grpc::SslCredentialsOptions ReadPems(const TlsFiles& tls) {
  if (tls.cert.empty() != tls.key.empty()) {
    Refuse("{}: got nothing, want both tls_cert and tls_key",
           tls.key.empty() ? "tls_key" : "tls_cert");
  }
  return {ReadPem("tls_ca", tls.ca), ReadPem("tls_key", tls.key), ReadPem("tls_cert", tls.cert)};
}

// The address, with a relative socket path made absolute if it is then still short enough for one.
std::string TargetOf(const std::string& address, const std::filesystem::path& folder) {
  constexpr std::string_view kScheme = "unix:";
  if (!address.starts_with(kScheme) || address.starts_with("unix:/")) return address;
  const std::string path = folder / address.substr(kScheme.size());
  if (path.size() >= sizeof(sockaddr_un::sun_path)) return address;
  std::string target(kScheme);  // gRPC reads it as a URI.
  for (const char c : path) target += c == '/' ? "/" : fmt::format("%{:02X}", uint8_t(c));
  return target;
}

std::unique_ptr<Stub> NewStub(const std::string& address, const ChannelSettings& settings) {
  WatchForks();
  RefuseIfForked();
  // Never undone, or closing the last client could wait ten seconds for one of gRPC's pollers.
  static std::once_flag started;
  std::call_once(started, grpc_init);
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(wire::kMaxMessageBytes);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_FRAME_SIZE, wire::kFrameBytes);
  // Channels would otherwise share one connection, and its reconnection backoff.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // The client retries by itself, and gRPC would keep a copy of what is sent.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  // http_proxy would otherwise apply even to loopback.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // Notices a server that has vanished in the middle of a long call.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 15'000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 30'000);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  const bool tls = !settings.paths.ca.empty() || !settings.paths.cert.empty();
  return v1::Lossd::NewStub(grpc::CreateCustomChannel(
      TargetOf(address, settings.folder),
      tls ? grpc::SslCredentials(settings.pem) : grpc::InsecureChannelCredentials(), arguments));
}

}  // namespace

ChannelSettings::ChannelSettings(const ClientOptions& options)
    : token(options.token), paths(options.tls), pem(ReadPems(paths)) {
  if (std::ranges::any_of(token, [](char c) { return c <= ' ' || c > '~'; })) {
    Refuse("token: got a space, a line break or the like, want printable ASCII");
  }
  std::error_code deleted;
  folder = std::filesystem::current_path(deleted);
}

std::optional<ChannelSettings> ChannelSettings::Renewed() const {
  TlsFiles now = paths;
  for (std::string* path : {&now.ca, &now.cert, &now.key}) {
    if (path->empty()) continue;
    *path = folder / *path;
    // Reading a pipe again could block.
    if (std::error_code gone; !std::filesystem::is_regular_file(*path, gone)) return std::nullopt;
  }
  ChannelSettings renewed = *this;
  try {
    renewed.pem = ReadPems(now);
  } catch (const Error&) {
    return std::nullopt;
  }
  const bool same = renewed.pem.pem_root_certs == pem.pem_root_certs &&
                    renewed.pem.pem_cert_chain == pem.pem_cert_chain &&
                    renewed.pem.pem_private_key == pem.pem_private_key;
  return same ? std::nullopt : std::optional(std::move(renewed));
}

Channel::Channel(std::string server, const ChannelSettings& settings)
    : address(std::move(server)), token(settings.token), stub(NewStub(address, settings)) {}

}  // namespace lossd
