// A server's TLS.
#pragma once

#include <grpcpp/security/server_credentials.h>

#include "base/mutex.h"
#include "server/rpc/file_watcher.h"
#include "server/rpc/options.h"

namespace lossd {

// Whether any of the flags of TLS is given.
bool WantsTls(const ServerOptions& options);

// The certificate, key and client CA that each handshake uses. gRPC's own watcher of files would
// take a bad one too, so this gives it only those that have passed the checks. Thread-safe.
class TlsCredentials : public grpc::ServerCredentials {
 public:
  // Refuses files that gRPC would reject without saying why.
  explicit TlsCredentials(const ServerOptions& options);

  const std::vector<FileWatcher::File>& files() const { return files_; }
  // For the connections that are made from now on. Returns whether anything has changed. Also
  // refuses a damaged chain, and a certificate that is not valid now.
  bool Renew(const FileWatcher::Texts& texts);

  void SetAuthMetadataProcessor(
      const std::shared_ptr<grpc::AuthMetadataProcessor>& processor) override;

 private:
  int AddPortToServer(const std::string& address, grpc_server* server) override;
  // gRPC calls it before each handshake.
  static grpc_ssl_certificate_config_reload_status Fetch(
      void* self, grpc_ssl_server_certificate_config** config);

  const std::vector<FileWatcher::File> files_;
  Mutex mutex_;
  FileWatcher::Texts texts_ ABSL_GUARDED_BY(mutex_);
  bool fetched_ ABSL_GUARDED_BY(mutex_) = false;  // gRPC has these texts
};

}  // namespace lossd
