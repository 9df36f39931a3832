// How a server is set up. docs/server.md describes each flag.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "server/rpc/admission.h"
#include "server/telemetry/telemetry.h"

namespace lossd {

namespace shard {
class Leader;
}

inline constexpr const char* kDefaultAddress = "127.0.0.1:50051";

struct ServerOptions {
  std::string listen = kDefaultAddress;  // HOST:PORT, where port 0 picks a free one, or unix:PATH
  Device device = {};
  shard::Leader* group = nullptr;               // to shard over; it must outlive the server
  std::optional<int64_t> workspace_bytes = {};  // half the GPU, or at most 5 GiB of host memory
  std::optional<int64_t> cache_bytes = {};      // a quarter of the device's memory
  std::vector<std::string> heads = {};          // NAME=PATH
  Limits limits = {};
  double drain_seconds = 10;
  TelemetryOptions telemetry = {};

  // Paths of files. A host other than loopback needs tokens, a client CA or `insecure`.
  std::string token_file = {};
  std::string tls_cert = {};
  std::string tls_key = {};
  std::string tls_client_ca = {};
  bool insecure = false;

  Allocator* allocator = nullptr;          // for tensors and workspace; null: lossd's own
  std::function<void()> on_fatal = [] {};  // the device has failed; health is already off
};

}  // namespace lossd
