#include "server/rpc/access.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>

#include <algorithm>
#include <cstring>

#include "base/fail.h"

namespace lossd {
namespace {

std::array<unsigned char, 32> DigestOf(std::string_view token) {
  std::array<unsigned char, 32> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(token.data()), token.size(), digest.data());
  return digest;
}

std::string_view Trimmed(std::string_view text) {
  constexpr const char* kSpace = " \t\r";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

bool HostHas(int family, const void* address) {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) return false;
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(list, freeifaddrs);
  for (; list != nullptr; list = list->ifa_next) {
    const sockaddr* own = list->ifa_addr;
    if (own == nullptr || own->sa_family != family) continue;
    const int order =
        family == AF_INET
            ? std::memcmp(&reinterpret_cast<const sockaddr_in*>(own)->sin_addr, address, 4)
            : std::memcmp(&reinterpret_cast<const sockaddr_in6*>(own)->sin6_addr, address, 16);
    if (order == 0) return true;
  }
  return false;
}

}  // namespace

std::vector<std::string> ParseTokens(std::string_view text) {
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    Refuse("got UTF-16, want the file saved as UTF-8");
  }
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  std::vector<std::string> tokens;
  for (int number = 1; !text.empty(); ++number) {
    const size_t end = std::min(text.find('\n'), text.size());
    const std::string_view token = Trimmed(text.substr(0, end));
    text.remove_prefix(std::min(end + 1, text.size()));
    if (token.empty() || token.starts_with('#')) continue;
    if (std::any_of(token.begin(), token.end(), [](char c) { return c <= ' ' || c > '~'; })) {
      Refuse("line {}: want one token of printable ASCII without spaces", number);
    }
    if (std::count(tokens.begin(), tokens.end(), token) > 0) {
      Refuse("line {}: repeats an earlier token, want each tenant to have its own", number);
    }
    tokens.emplace_back(token);
  }
  if (tokens.empty()) Refuse("got no token, want one a line");
  return tokens;
}

Access::Access(const std::vector<std::string>& tokens) {
  std::transform(tokens.begin(), tokens.end(), std::back_inserter(digests_), DigestOf);
}

Tenant Access::Identify(std::string_view authorization) const {
  if (open()) return 0;
  constexpr std::string_view kScheme = "Bearer ";
  if (authorization.size() <= kScheme.size() ||
      strncasecmp(authorization.data(), kScheme.data(), kScheme.size()) != 0) {
    Fail(Code::kUnauthenticated, "token: got none, want one of this server's; set LOSSD_TOKEN");
  }
  const auto shown = DigestOf(Trimmed(authorization.substr(kScheme.size())));
  int number = 0;  // the tenant's, plus 1
  for (int i = 0; i < std::ssize(digests_); ++i) {
    number += (i + 1) * int{CRYPTO_memcmp(digests_[i].data(), shown.data(), shown.size()) == 0};
  }
  if (number == 0) Fail(Code::kUnauthenticated, "token: got one that this server does not know");
  return number - 1;
}

bool IsOnThisHost(const std::string& peer) {
  if (peer.starts_with("unix")) return true;
  if (!peer.starts_with("ipv")) return false;
  const size_t start = peer.find(':') + 1;
  std::string host = peer.substr(start, peer.rfind(':') - start);
  if (in_addr ip{}; inet_pton(AF_INET, host.c_str(), &ip) == 1) {
    return ntohl(ip.s_addr) >> 24 == 127 || HostHas(AF_INET, &ip);
  }
  // In brackets, which gRPC may have escaped, and perhaps with a zone.
  host.erase(0, host.starts_with("%5B") ? 3 : 1);
  host.erase(std::min(host.find_first_of("%]"), host.size()));
  in6_addr ip{};
  return inet_pton(AF_INET6, host.c_str(), &ip) == 1 && HostHas(AF_INET6, &ip);
}

}  // namespace lossd
