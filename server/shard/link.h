// A TCP connection between two ranks, for small messages.
#pragma once

#include <google/protobuf/message_lite.h>

#include <utility>

#include "server/shard/options.h"

namespace lossd::shard {

// Owns a listening or a connected socket. Each message is a protobuf after its length in four
// bytes. Failures throw kUnavailable.
class Link {
 public:
  static constexpr uint32_t kLargestMessage = 64 << 20;

  explicit Link(int socket = -1) : socket_(socket) {}
  Link(Link&& other) noexcept : socket_(std::exchange(other.socket_, -1)) {}
  Link& operator=(Link&& other) noexcept;
  ~Link();

  // Both take HOST:PORT. Port 0 picks a free one.
  static Link Listen(const std::string& address);
  static Link Connect(const std::string& address, Clock::time_point deadline);
  // An empty Link if the caller has hung up in the meantime.
  Link Accept() const;

  explicit operator bool() const { return socket_ >= 0; }
  int socket() const { return socket_; }
  // This end's numeric host, and that with its port.
  std::string host() const;
  std::string address() const;

  // Whether there is something to read or accept, or the other end has closed, in time.
  bool Ready(Clock::time_point deadline) const;
  void Send(const google::protobuf::MessageLite& message) const;
  void Receive(google::protobuf::MessageLite& message, Clock::time_point deadline,
               uint32_t most_bytes = kLargestMessage) const;
  // Fails all calls at both ends, now and later. Thread-safe.
  void Shutdown() const;

 private:
  void Read(void* to, size_t bytes, Clock::time_point deadline) const;

  int socket_;
};

}  // namespace lossd::shard
