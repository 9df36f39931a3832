#include "server/rpc/tls.h"

#include <openssl/pem.h>

#include "base/fail.h"
#include "base/files.h"

namespace lossd {
namespace {

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

template <class T>
Owned<T> Parse(const std::string& text, T* (*read)(BIO*, T**, pem_password_cb*, void*),
               void (*release)(T*)) {
  const Owned<BIO> source(BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_vfree);
  char no_password[] = "";  // Without one, OpenSSL would ask the terminal.
  return {read(source.get(), nullptr, nullptr, no_password), release};
}

Owned<X509> Certificate(const char* flag, const std::string& path, const std::string& text) {
  Owned<X509> certificate = Parse(text, PEM_read_bio_X509, X509_free);
  if (!certificate) Refuse("{}: got {}, want a certificate in PEM form", flag, path);
  return certificate;
}

}  // namespace

std::shared_ptr<grpc::ServerCredentials> CredentialsFor(const ServerOptions& options) {
  if (options.tls_cert.empty() && options.tls_key.empty() && options.tls_client_ca.empty()) {
    return grpc::InsecureServerCredentials();
  }
  if (options.tls_cert.empty() || options.tls_key.empty()) {
    Refuse("{}: got nothing, want both --tls-cert and --tls-key for TLS",
           options.tls_cert.empty() ? "--tls-cert" : "--tls-key");
  }
  const std::string chain = ReadFile("--tls-cert", options.tls_cert);
  const std::string key = ReadFile("--tls-key", options.tls_key);
  const Owned<X509> certificate = Certificate("--tls-cert", options.tls_cert, chain);
  const Owned<EVP_PKEY> secret = Parse(key, PEM_read_bio_PrivateKey, EVP_PKEY_free);
  if (!secret || X509_check_private_key(certificate.get(), secret.get()) != 1) {
    Refuse("--tls-key: got {}, want the unencrypted PEM key of {}", options.tls_key,
           options.tls_cert);
  }
  grpc::SslServerCredentialsOptions tls;
  tls.pem_key_cert_pairs.push_back({key, chain});
  if (!options.tls_client_ca.empty()) {
    tls.pem_root_certs = ReadFile("--tls-client-ca", options.tls_client_ca);
    Certificate("--tls-client-ca", options.tls_client_ca, tls.pem_root_certs);
    tls.client_certificate_request = GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY;
  }
  return grpc::SslServerCredentials(tls);
}

}  // namespace lossd
