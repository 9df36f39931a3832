#include "client/cpp/forks.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <filesystem>

#include "base/fail.h"
#include "base/mutex.h"

namespace lossd {
namespace {

std::atomic<pid_t> first_user = 0;

// The servers that this process is connected to, as PeerOf writes them.
struct Peers {
  Mutex mutex;
  std::list<std::string> list ABSL_GUARDED_BY(mutex);
};

Peers& AllPeers() {
  static Peers& peers = *new Peers;  // A client may outlive the statics.
  return peers;
}

// "IP:PORT", "unix:PATH", or "" for anything but a connected socket.
std::string PeerOf(int file) {
  union {
    sockaddr any;
    sockaddr_in v4;
    sockaddr_in6 v6;
    sockaddr_un local;
  } peer{};
  socklen_t size = sizeof peer;
  if (getpeername(file, &peer.any, &size) != 0) return "";
  if (peer.any.sa_family == AF_UNIX) {
    const size_t bytes =
        std::min(size - offsetof(sockaddr_un, sun_path), sizeof peer.local.sun_path);
    return bytes == 0 ? "" : "unix:" + std::string(peer.local.sun_path, bytes);
  }
  char ip[INET6_ADDRSTRLEN] = "";
  if (peer.any.sa_family == AF_INET) {
    inet_ntop(AF_INET, &peer.v4.sin_addr, ip, sizeof ip);
  } else if (IN6_IS_ADDR_V4MAPPED(&peer.v6.sin6_addr)) {
    inet_ntop(AF_INET, &peer.v6.sin6_addr.s6_addr[12], ip, sizeof ip);
  } else {
    inet_ntop(AF_INET6, &peer.v6.sin6_addr, ip, sizeof ip);
  }
  return fmt::format("{}:{}", ip, ntohs(peer.v4.sin_port));  // The port is in one place for both.
}

// The kernel names a Unix socket by the path that the server bound, which differs from the client's
// under a link or a mount. A connection that is closed at once tells it.
std::string BoundPathOf(const std::string& path) {
  sockaddr_un where{.sun_family = AF_UNIX, .sun_path = {}};
  const size_t bytes = path.copy(where.sun_path, sizeof where.sun_path);
  const int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  const bool reached = connect(probe, reinterpret_cast<const sockaddr*>(&where),
                               offsetof(sockaddr_un, sun_path) + bytes) == 0;
  std::string peer = reached ? PeerOf(probe) : "";
  close(probe);
  return peer;
}

std::string Unescaped(const std::string& uri) {
  std::string text;
  for (size_t i = 0; i < uri.size(); ++i) {
    const bool escape = uri[i] == '%' && i + 2 < uri.size();
    text +=
        escape ? static_cast<char>(std::strtol(uri.substr(i + 1, 2).c_str(), nullptr, 16)) : uri[i];
    if (escape) i += 2;
  }
  return text;
}

// From gRPC's "ipv4:127.0.0.1:80", "ipv6:%5B::1%5D:80", "unix:PATH" or "unix-abstract:NAME".
std::string PeerOfUri(const std::string& uri) {
  std::string rest = Unescaped(uri.substr(uri.find(':') + 1));
  if (uri.starts_with("unix:")) return BoundPathOf(rest);
  if (uri.starts_with("unix-abstract:")) return BoundPathOf('\0' + rest);
  std::erase_if(rest, [](char c) { return c == '[' || c == ']'; });
  return rest;
}

// The lock is held across the fork, so that the child finds the list whole.
ABSL_NO_THREAD_SAFETY_ANALYSIS void BeforeFork() { AllPeers().mutex.lock(); }
ABSL_NO_THREAD_SAFETY_ANALYSIS void AfterForkInParent() { AllPeers().mutex.unlock(); }

// Each socket is replaced by /dev/null, so that its number is not given to another file.
ABSL_NO_THREAD_SAFETY_ANALYSIS void AfterForkInChild() {
  Peers& peers = AllPeers();
  const std::list<std::string> servers = std::exchange(peers.list, {});
  peers.mutex.unlock();
  if (servers.empty()) return;
  const int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
  std::error_code error;
  for (std::filesystem::directory_iterator each("/proc/self/fd", error), end; each != end;
       each.increment(error)) {
    const int file = std::stoi(each->path().filename());
    const std::string peer = PeerOf(file);
    if (!peer.empty() && std::ranges::count(servers, peer) > 0) dup3(nothing, file, O_CLOEXEC);
  }
  close(nothing);
}

}  // namespace

void WatchForks() {
  if (pid_t none = 0; !first_user.compare_exchange_strong(none, getpid())) return;
  AllPeers();
  pthread_atfork(BeforeFork, AfterForkInParent, AfterForkInChild);
}

bool Forked() { return first_user != 0 && first_user != getpid(); }

void RefuseIfForked() {
  if (!Forked()) return;
  Fail(Code::kFailedPrecondition,
       "this process was forked after lossd connected, and gRPC does not survive a fork; call "
       "lossd from the parent, or start workers with the 'spawn' method");
}

CloseOnFork::CloseOnFork(const std::string& peer) {
  std::string address = PeerOfUri(peer);
  Peers& peers = AllPeers();
  const MutexLock lock(peers.mutex);
  entry_ = peers.list.insert(peers.list.end(), std::move(address));
}

CloseOnFork::~CloseOnFork() {
  if (Forked()) return;
  Peers& peers = AllPeers();
  const MutexLock lock(peers.mutex);
  peers.list.erase(entry_);
}

}  // namespace lossd
