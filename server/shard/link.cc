#include "server/shard/link.h"

#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstring>

#include "base/fail.h"

namespace lossd::shard {
namespace {

using Addresses = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

[[noreturn]] void FailLink(const std::string& cause) { throw Error(Code::kUnavailable, cause); }

Addresses Resolve(const std::string& address) {
  const size_t colon = address.rfind(':');
  const std::string port = colon == std::string::npos ? "" : address.substr(colon + 1);
  uint16_t number = 0;
  const auto [end, error] = std::from_chars(port.data(), port.data() + port.size(), number);
  if (colon == 0 || error != std::errc() || *end != '\0') {
    Refuse("--rendezvous: got '{}', want HOST:PORT", address);
  }
  std::string host = address.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int status = getaddrinfo(host.c_str(), port.c_str(), &hints, &found); status != 0) {
    FailLink(fmt::format("cannot resolve {}: {}", host, gai_strerror(status)));
  }
  return {found, freeaddrinfo};
}

void Enable(int socket, int level, int option) {
  const int on = 1;
  setsockopt(socket, level, option, &on, sizeof on);
}

bool Await(int socket, int16_t events, Clock::time_point deadline) {
  pollfd entry{socket, events, 0};
  do {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
    if (poll(&entry, 1, std::clamp<int64_t>(left.count(), 0, 60'000)) > 0) return true;
  } while (Clock::now() < deadline);
  return false;
}

std::pair<std::string, std::string> HostAndPort(int socket) {
  sockaddr_storage own{};
  socklen_t size = sizeof own;
  char host[NI_MAXHOST] = {};
  char port[NI_MAXSERV] = {};
  getsockname(socket, reinterpret_cast<sockaddr*>(&own), &size);
  getnameinfo(reinterpret_cast<sockaddr*>(&own), size, host, sizeof host, port, sizeof port,
              NI_NUMERICHOST | NI_NUMERICSERV);
  return {host, port};
}

}  // namespace

Link& Link::operator=(Link&& other) noexcept {
  std::swap(socket_, other.socket_);
  return *this;
}

Link::~Link() {
  if (socket_ >= 0) close(socket_);
}

Link Link::Listen(const std::string& address) {
  const Addresses found = Resolve(address);
  int cause = 0;
  for (const addrinfo* each = found.get(); each != nullptr; each = each->ai_next) {
    Link link(::socket(each->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    Enable(link.socket_, SOL_SOCKET, SO_REUSEADDR);
    if (bind(link.socket_, each->ai_addr, each->ai_addrlen) == 0 &&
        listen(link.socket_, SOMAXCONN) == 0) {
      return link;
    }
    cause = errno;
  }
  FailLink(fmt::format("--rendezvous: cannot listen on {}: {}", address, std::strerror(cause)));
}

Link Link::Connect(const std::string& address, Clock::time_point deadline) {
  const Addresses found = Resolve(address);
  int cause = 0;
  for (const addrinfo* each = found.get(); each != nullptr; each = each->ai_next) {
    Link link(::socket(each->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    Enable(link.socket_, IPPROTO_TCP, TCP_NODELAY);
    cause = connect(link.socket_, each->ai_addr, each->ai_addrlen) == 0 ? 0 : errno;
    if (cause == EINPROGRESS) {
      cause = ETIMEDOUT;
      socklen_t size = sizeof cause;
      if (Await(link.socket_, POLLOUT, deadline)) {
        getsockopt(link.socket_, SOL_SOCKET, SO_ERROR, &cause, &size);
      }
    }
    if (cause == 0) return link;
  }
  FailLink(std::strerror(cause));
}

Link Link::Accept() const {
  Link link(accept4(socket_, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (link) Enable(link.socket_, IPPROTO_TCP, TCP_NODELAY);
  return link;
}

std::string Link::host() const { return HostAndPort(socket_).first; }

std::string Link::address() const {
  const auto [host, port] = HostAndPort(socket_);
  return host + ":" + port;
}

bool Link::Ready(Clock::time_point deadline) const { return Await(socket_, POLLIN, deadline); }

void Link::Send(const google::protobuf::MessageLite& message) const {
  const uint32_t size = htonl(message.ByteSizeLong());
  std::string bytes(reinterpret_cast<const char*>(&size), sizeof size);
  message.AppendToString(&bytes);
  for (std::string_view left = bytes; !left.empty();) {
    const ssize_t sent = send(socket_, left.data(), left.size(), MSG_NOSIGNAL);
    if (sent >= 0) {
      left.remove_prefix(sent);
    } else if (errno == EAGAIN || errno == EINTR) {
      Await(socket_, POLLOUT, Clock::time_point::max());
    } else {
      FailLink("it closed its connection");
    }
  }
}

void Link::Receive(google::protobuf::MessageLite& message, Clock::time_point deadline,
                   uint32_t most_bytes) const {
  uint32_t size = 0;
  Read(&size, sizeof size, deadline);
  if (ntohl(size) > most_bytes) FailLink("it speaks another protocol");
  std::string bytes(ntohl(size), '\0');
  Read(bytes.data(), bytes.size(), deadline);
  if (!message.ParseFromString(bytes)) FailLink("it speaks another protocol");
}

void Link::Read(void* to, size_t bytes, Clock::time_point deadline) const {
  for (size_t done = 0; done < bytes;) {
    const ssize_t got = recv(socket_, static_cast<char*>(to) + done, bytes - done, 0);
    if (got > 0) {
      done += got;
    } else if (got == 0 || (errno != EAGAIN && errno != EINTR)) {
      FailLink("it closed its connection");
    } else if (!Ready(deadline)) {
      FailLink("it did not answer in time");
    }
  }
}

void Link::Shutdown() const { shutdown(socket_, SHUT_RDWR); }

}  // namespace lossd::shard
