#include "server/rpc/listener.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <set>

#include "base/fail.h"
#include "server/rpc/capacity.h"
#include "server/telemetry/process.h"

namespace lossd {
namespace {

constexpr auto kPauseAfterShortage = std::chrono::milliseconds(100);
constexpr auto kQuietAfterWarning = std::chrono::seconds(10);
// Data that stays unacknowledged for this long ends a connection, as an unanswered ping does.
constexpr int kUnacknowledgedMs = 60'000;

// Returns errno, or 0 after adding a socket. Connections inherit its options.
int AddSocket(const sockaddr* address, socklen_t size, std::vector<wire::Descriptor>& sockets) {
  const int number = socket(address->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (number < 0) return errno;
  wire::Descriptor listening(number, "socket");
  const auto set = [&](int level, int option, int value) {
    setsockopt(number, level, option, &value, sizeof value);
  };
  if (address->sa_family != AF_UNIX) {
    set(SOL_SOCKET, SO_REUSEADDR, 1);
    set(IPPROTO_TCP, TCP_NODELAY, 1);
    set(IPPROTO_TCP, TCP_USER_TIMEOUT, kUnacknowledgedMs);
  }
  if (address->sa_family == AF_INET6) set(IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (bind(number, address, size) != 0 || listen(number, SOMAXCONN) != 0) return errno;
  sockets.push_back(std::move(listening));
  return 0;
}

// The port lies at the same offset in sockaddr_in.
in_port_t& PortIn(sockaddr* address) { return reinterpret_cast<sockaddr_in6*>(address)->sin6_port; }

int BoundPort(const wire::Descriptor& listening) {
  sockaddr_in6 address{};
  socklen_t size = sizeof address;
  getsockname(listening.get(), reinterpret_cast<sockaddr*>(&address), &size);
  return ntohs(address.sin6_port);
}

}  // namespace

Listener::Listener(const std::string& host, int port, Callbacks callbacks)
    : callbacks_(std::move(callbacks)), port_(port) {
  const auto fail = [&](const char* cause) {
    Fail(Code::kUnavailable,
         "cannot listen on {}:{}: it is in use, or not an address of this host ({})", host, port,
         cause);
  };
  const std::string name = host.starts_with('[') ? host.substr(1, host.size() - 2) : host;
  // Either wildcard means both families, or IPv4 on a host without IPv6.
  const bool wildcard = name == "0.0.0.0" || name == "::";
  int error = 0;
  for (const std::string& each :
       wildcard ? std::vector<std::string>{"::", "0.0.0.0"} : std::vector{name}) {
    if (!sockets_.empty()) break;
    const addrinfo hints{.ai_socktype = SOCK_STREAM};
    addrinfo* found = nullptr;
    if (const int status = getaddrinfo(each.c_str(), nullptr, &hints, &found); status != 0) {
      fail(gai_strerror(status));
    }
    const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, freeaddrinfo);
    std::set<std::string> tried;  // /etc/hosts may give an address twice
    for (; found != nullptr; found = found->ai_next) {
      if (!tried.emplace(reinterpret_cast<char*>(found->ai_addr), found->ai_addrlen).second)
        continue;
      PortIn(found->ai_addr) = htons(port_);
      error = AddSocket(found->ai_addr, found->ai_addrlen, sockets_);
      if (error == 0) port_ = BoundPort(sockets_.back());
      // A second server must fail to start, not take the calls to another address of the name.
      if (error == EADDRINUSE && port != 0) fail(std::strerror(error));
    }
  }
  if (sockets_.empty()) fail(std::strerror(error));
  thread_ = std::jthread(std::bind_front(&Listener::Loop, this));
}

Listener::Listener(const std::string& path, Callbacks callbacks)
    : callbacks_(std::move(callbacks)), path_(path) {
  if (std::error_code absent; std::filesystem::is_socket(path, absent)) unlink(path.c_str());
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  const bool fits = path.copy(address.sun_path, sizeof address.sun_path - 1) == path.size();
  const int error = fits
                        ? AddSocket(reinterpret_cast<sockaddr*>(&address), sizeof address, sockets_)
                        : ENAMETOOLONG;
  if (error != 0) {
    Fail(Code::kUnavailable, "cannot listen on unix:{}: {}", path, std::strerror(error));
  }
  thread_ = std::jthread(std::bind_front(&Listener::Loop, this));
}

Listener::~Listener() {
  thread_.request_stop();
  for (const wire::Descriptor& each : sockets_) shutdown(each.get(), SHUT_RDWR);  // ends the poll
  thread_.join();
  if (!path_.empty()) unlink(path_.c_str());
}

void Listener::Loop(const std::stop_token& stop) {
  std::vector<pollfd> polled;
  polled.reserve(sockets_.size());
  for (const wire::Descriptor& each : sockets_) polled.push_back({each.get(), POLLIN, 0});
  for (;;) {
    const int ready = poll(polled.data(), polled.size(), /*timeout=*/1000);
    if (stop.stop_requested()) return;
    if (ready < 0) std::this_thread::sleep_for(kPauseAfterShortage);
    for (size_t i = 0; ready > 0 && i < polled.size(); ++i) {
      if (polled[i].revents != 0) Accept(sockets_[i]);
    }
  }
}

void Listener::Accept(const wire::Descriptor& listening) {
  const int number = accept4(listening.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (number < 0) {
    // Any other error is that of one connection, which has gone.
    if (errno != EMFILE && errno != ENFILE && errno != ENOBUFS && errno != ENOMEM) return;
    NoteRefusal(std::strerror(errno));
    return std::this_thread::sleep_for(kPauseAfterShortage);
  }
  // A new descriptor is the lowest free one, so all below it are in use.
  if (number < ConnectionDescriptorEnd()) return callbacks_.serve(number);
  NoteRefusal(fmt::format("{} of {} files are open; raise the limit (ulimit -n)", number,
                          SoftLimit(RLIMIT_NOFILE)));
  close(number);
}

void Listener::NoteRefusal(const std::string& cause) {
  callbacks_.on_refusal();
  const auto now = std::chrono::steady_clock::now();
  if (now < quiet_until_) return;
  quiet_until_ = now + kQuietAfterWarning;
  spdlog::warn("refusing connections: {}", cause);
}

}  // namespace lossd
