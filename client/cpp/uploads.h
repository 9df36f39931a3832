// Sends heads to the server.
#pragma once

#include "client/cpp/courier.h"
#include "lossd/client.h"

namespace lossd {

// Puts a weight into the server's cache, which keeps it for at least as long as this lives.
class CacheUpload {
 public:
  // Returns at once. The server may forget `replaces`.
  CacheUpload(Session& session, Connection& connection, const Tensor& weight, const std::string& id,
              const std::string& replaces, Backend& backend, const Patience& patience);

  // Sends the weight unless the server has it.
  void Finish();

 private:
  Connection& connection_;
  Courier courier_;
  v1::PutHeadRequest first_;
  Stream<v1::PutHeadRequest, v1::PutHeadResponse> stream_;
};

v1::Head PutNamedHead(Session& session, Connection& connection, const std::string& name,
                      const HeadParts& parts, Backend& backend, const Patience& patience);

}  // namespace lossd
