// The sockets on which a server accepts its clients.
#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "wire/region.h"

namespace lossd {

// gRPC's own listener stops for good once accept() has run out of file descriptors, and has no
// limit on connections. This one accepts on its own thread, closes at once a connection that would
// take one of the spare descriptors, and outlasts any shortage. Owned by the Server.
class Listener {
 public:
  struct Callbacks {
    std::function<void(int socket)> serve;  // takes over a connection
    std::function<void()> on_refusal;
  };

  // Both start listening, or throw kUnavailable.
  // On every address of `host`. Port 0 picks a free one.
  Listener(const std::string& host, int port, Callbacks callbacks);
  // On a Unix socket, which replaces a stale one and gets its mode from the umask.
  Listener(const std::string& path, Callbacks callbacks);
  ~Listener();

  int port() const { return port_; }

 private:
  void Loop(const std::stop_token& stop);
  void Accept(const wire::Descriptor& listening);
  void NoteRefusal(const std::string& cause);

  const Callbacks callbacks_;
  std::vector<wire::Descriptor> sockets_;
  const std::string path_;
  int port_ = 0;
  std::chrono::steady_clock::time_point quiet_until_;  // for the log
  std::jthread thread_;
};

}  // namespace lossd
