// One channel to a server, and the lease held on it.
#pragma once

#include <mutex>

#include "client/cpp/stream.h"
#include "lossd/v1/service.grpc.pb.h"

namespace lossd {

// Throws in the child of a process that had already used gRPC, which cannot work there.
void RefuseIfForked();

std::unique_ptr<v1::Lossd::Stub> NewStub(const std::string& address);

// Never reconnects: after a failure the client makes a new one. Thread-safe.
class Connection {
 public:
  // The result is safe to drop in a forked child.
  static std::shared_ptr<Connection> Open(const std::string& address, const Patience& patience);

  template <class Request, class Response, class Prepare>
  std::unique_ptr<Stream<Request, Response>> Call(Prepare prepare, const Patience& patience) {
    return std::make_unique<Stream<Request, Response>>(*stub_, prepare, address_, patience);
  }

  const std::string& lease() const { return lease_id_; }

  // Tells the server to free a step. A failure means that the lease is gone, and the step with it.
  void Release(uint64_t step) noexcept;

 private:
  Connection(const std::string& address, const Patience& patience);

  std::string address_;
  std::unique_ptr<v1::Lossd::Stub> stub_;
  std::mutex mutex_;
  Stream<v1::LeaseRequest, v1::LeaseResponse> lease_;  // guarded by mutex_
  bool lease_open_ = true;                             // guarded by mutex_
  std::string lease_id_;
};

}  // namespace lossd
