// Sends heads to the server.
#pragma once

#include "client/cpp/tensor_transport.h"
#include "lossd/client.h"

namespace lossd {

// Puts a weight into the server's cache, which keeps it for at least as long as this lives.
class CacheUpload {
 public:
  // Returns at once. The server may forget `replaces`.
  CacheUpload(Session& session, Connection& connection, const Tensor& weight, const std::string& id,
              const std::string& replaces, Backend& backend, const Deadline& deadline);

  // Sends the weight unless the server has it.
  void Finish();

 private:
  Connection& connection_;
  TensorTransport transport_;
  v1::PutHeadRequest first_;
  Stream<v1::PutHeadRequest, v1::PutHeadResponse> stream_;
};

v1::Head PutNamedHead(Session& session, Connection& connection, const std::string& name,
                      const HeadParts& parts, Backend& backend, const Deadline& deadline);

}  // namespace lossd
