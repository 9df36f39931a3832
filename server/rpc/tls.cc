#include "server/rpc/tls.h"

#include <grpc/grpc_security.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>

#include <utility>

#include "base/fail.h"

namespace lossd {
namespace {

using PemFiles = std::vector<FileWatcher::File>;
// Their order there.
constexpr size_t kChain = 0;
constexpr size_t kKey = 1;
constexpr size_t kClientCa = 2;

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

// All of one kind, up to the end or the first that is damaged.
template <class T>
std::vector<Owned<T>> Parse(const std::string& text, T* (*read)(BIO*, T**, pem_password_cb*, void*),
                            void (*release)(T*)) {
  const Owned<BIO> source(BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_vfree);
  char no_password[] = "";  // Without one, OpenSSL would ask the terminal.
  std::vector<Owned<T>> all;
  while (T* next = read(source.get(), nullptr, nullptr, no_password))
    all.emplace_back(next, release);
  return all;
}

// Returns the first.
Owned<X509> CheckCertificates(const FileWatcher::File& file, const std::string& text, bool whole) {
  auto all = Parse(text, PEM_read_bio_X509, X509_free);
  const bool at_end = ERR_GET_REASON(ERR_peek_last_error()) == PEM_R_NO_START_LINE;
  if (all.empty()) Refuse("{}: got {}, want a certificate in PEM form", file.flag, file.path);
  if (whole && !at_end) {
    Refuse("{}: got {}, whose certificate {} is damaged", file.flag, file.path, all.size() + 1);
  }
  return std::move(all.front());
}

void CheckPem(const PemFiles& files, const FileWatcher::Texts& texts, bool renewal) {
  const std::string& path = files[kChain].path;
  const Owned<X509> certificate = CheckCertificates(files[kChain], texts[kChain], renewal);
  const auto keys = Parse(texts[kKey], PEM_read_bio_PrivateKey, EVP_PKEY_free);
  if (keys.empty() || X509_check_private_key(certificate.get(), keys.front().get()) != 1) {
    Refuse("--tls-key: got {}, want the unencrypted PEM key of {}", files[kKey].path, path);
  }
  const Owned<SSL_CTX> trial(SSL_CTX_new(TLS_server_method()), SSL_CTX_free);
  if (SSL_CTX_use_certificate(trial.get(), certificate.get()) != 1) {
    const char* reason = ERR_reason_error_string(ERR_peek_last_error());
    Refuse("--tls-cert: got {}, which OpenSSL rejects: {}", path,
           reason != nullptr ? reason : "no reason given");
  }
  if (renewal && (X509_cmp_current_time(X509_get0_notBefore(certificate.get())) > 0 ||
                  X509_cmp_current_time(X509_get0_notAfter(certificate.get())) < 0)) {
    Refuse("--tls-cert: got {}, which has expired or is not valid yet", path);
  }
  if (!files[kClientCa].path.empty())
    CheckCertificates(files[kClientCa], texts[kClientCa], renewal);
}

}  // namespace

bool WantsTls(const ServerOptions& options) {
  return !options.tls_cert.empty() || !options.tls_key.empty() || !options.tls_client_ca.empty();
}

TlsCredentials::TlsCredentials(const ServerOptions& options)
    : files_{{"--tls-cert", options.tls_cert},
             {"--tls-key", options.tls_key},
             {"--tls-client-ca", options.tls_client_ca}} {
  if (options.tls_cert.empty() || options.tls_key.empty()) {
    Refuse("{}: got nothing, want both --tls-cert and --tls-key for TLS",
           options.tls_cert.empty() ? "--tls-cert" : "--tls-key");
  }
  texts_ = FileWatcher::Read(files_);
  CheckPem(files_, texts_, /*renewal=*/false);
}

bool TlsCredentials::Renew(const FileWatcher::Texts& texts) {
  const MutexLock lock(mutex_);
  if (texts == texts_) return false;
  CheckPem(files_, texts, /*renewal=*/true);
  texts_ = texts;
  fetched_ = false;
  return true;
}

void TlsCredentials::SetAuthMetadataProcessor(
    const std::shared_ptr<grpc::AuthMetadataProcessor>& /*processor*/) {
  Fail(Code::kUnimplemented, "the Dispatcher checks tokens, not gRPC");
}

int TlsCredentials::AddPortToServer(const std::string& address, grpc_server* server) {
  const auto clients = files_[kClientCa].path.empty()
                           ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
                           : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY;
  const Owned<grpc_server_credentials> credentials(
      grpc_ssl_server_credentials_create_with_options(
          grpc_ssl_server_credentials_create_options_using_config_fetcher(clients, Fetch, this)),
      grpc_server_credentials_release);
  return grpc_server_add_http2_port(server, address.c_str(), credentials.get());
}

grpc_ssl_certificate_config_reload_status TlsCredentials::Fetch(
    void* self, grpc_ssl_server_certificate_config** config) {
  TlsCredentials& tls = *static_cast<TlsCredentials*>(self);
  const MutexLock lock(tls.mutex_);
  if (std::exchange(tls.fetched_, true)) return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_UNCHANGED;
  const grpc_ssl_pem_key_cert_pair pair{tls.texts_[kKey].c_str(), tls.texts_[kChain].c_str()};
  // gRPC wants roots even if it asks clients for no certificate, and then never uses them.
  const std::string& roots = tls.texts_[tls.files_[kClientCa].path.empty() ? kChain : kClientCa];
  *config = grpc_ssl_server_certificate_config_create(roots.c_str(), &pair, 1);
  return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_NEW;
}

}  // namespace lossd
