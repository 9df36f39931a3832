// How a client reaches its server.
#pragma once

#include <optional>
#include <string>

namespace lossd {

// How large tensors travel.
enum class Transport {
  kAuto,     // the first of the others that works for the tensors' device
  kCudaIpc,  // through the server's GPU memory
  kShm,      // through shared host memory
  kGrpc,
};

// "auto", "cuda_ipc", "shm" or "grpc".
const char* NameOf(Transport transport);
// Refuses any other text, naming `field`.
Transport ParseTransport(const std::string& field, const std::string& text);

// Paths of PEM files. Any of them turns TLS on. A client keeps what it first read, and reads them
// again only when it cannot connect with that.
struct TlsFiles {
  std::string ca = {};  // signed the server's certificate; empty: the system's
  std::string cert = {};
  std::string key = {};
};

struct ClientOptions {
  double connect_seconds = 5;
  double call_seconds = 600;      // for one Forward or Backward, transfers and retries included
  double reconnect_seconds = 10;  // how long a call waits for a server that has gone away
  Transport transport = Transport::kAuto;
  int connections = 8;  // for large tensors over gRPC
  std::string token = {};
  std::string run = {};  // the label of the training metrics
  TlsFiles tls = {};
  // Chooses among several addresses, and goes into the server's log of bad steps. By default the
  // environment's RANK, or else 0.
  std::optional<int> rank = {};
  bool training_metrics = true;  // false keeps the steps out of them, as suits a load test
};

// Bytes of tensors, over any transport.
struct Traffic {
  int64_t sent = 0;
  int64_t received = 0;
};

}  // namespace lossd
