#include "server/rpc/access.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <set>
#include <utility>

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

bool IsWord(std::string_view text) {
  return !text.empty() && std::ranges::all_of(text, [](char c) { return c > ' ' && c <= '~'; });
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

std::vector<Token> ParseTokens(std::string_view text) {
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    Refuse("got UTF-16, want the file saved as UTF-8");
  }
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  std::vector<Token> tokens;
  for (int number = 1; !text.empty(); ++number) {
    const size_t end = std::min(text.find('\n'), text.size());
    const std::string_view line = Trimmed(text.substr(0, end));
    text.remove_prefix(std::min(end + 1, text.size()));
    if (line.empty() || line.starts_with('#')) continue;
    const std::string_view token = line.substr(0, line.find_first_of(" \t"));
    const std::string_view rest = Trimmed(line.substr(token.size()));
    constexpr std::string_view kNameKey = "tenant=";
    const std::string_view name = rest.starts_with(kNameKey) ? rest.substr(kNameKey.size()) : "";
    if (!IsWord(token) || (!rest.empty() && !IsWord(name))) {
      Refuse("line {}: want one token of printable ASCII without spaces, and perhaps tenant=NAME",
             number);
    }
    if (std::ranges::count(tokens, token, &Token::text) > 0) {
      Refuse("line {}: repeats an earlier token, want each tenant to have its own", number);
    }
    tokens.push_back({std::string(token), std::string(name)});
  }
  if (tokens.empty()) Refuse("got no token, want one a line");
  return tokens;
}

std::vector<Token> ParseTokenFile(const std::string& path, std::string_view text) {
  try {
    return ParseTokens(text);
  } catch (const Error& error) {
    Refuse("--token-file: {}: {}", path, error.what());
  }
}

Access::Access(const std::vector<Token>& tokens) : open_(tokens.empty()) { Replace(tokens); }

Access::Grant Access::Identify(std::string_view authorization, std::function<void()> revoke) {
  if (open()) return {0, nullptr};
  constexpr std::string_view kScheme = "Bearer ";
  if (authorization.size() <= kScheme.size() ||
      strncasecmp(authorization.data(), kScheme.data(), kScheme.size()) != 0) {
    Fail(Code::kUnauthenticated, "token: got none, want one of this server's; set LOSSD_TOKEN");
  }
  const auto shown = DigestOf(Trimmed(authorization.substr(kScheme.size())));
  const MutexLock lock(mutex_);
  int number = 0;  // the entry's, plus 1
  for (int i = 0; i < std::ssize(entries_); ++i) {
    const int order = CRYPTO_memcmp(entries_[i].digest.data(), shown.data(), shown.size());
    number += (i + 1) * int{order == 0};
  }
  if (number == 0) Fail(Code::kUnauthenticated, "token: got one that this server does not know");
  const auto call = calls_.insert(calls_.end(), {entries_[number - 1], std::move(revoke)});
  const auto unregister = [this, call](void* /*access*/) {
    const MutexLock ending(mutex_);
    calls_.erase(call);
  };
  return {call->entry.tenant, {this, unregister}};
}

Access::Change Access::Replace(const std::vector<Token>& tokens) {
  // Who a token belongs to: the name, or else the token itself.
  const auto owner_of = [](const std::string& name, const std::array<unsigned char, 32>& digest) {
    return std::pair(name, name.empty() ? digest : decltype(Entry::digest){});
  };
  const MutexLock lock(mutex_);
  std::map<std::pair<std::string, decltype(Entry::digest)>, Tenant> tenants;
  for (const Entry& old : entries_) tenants[owner_of(old.tenant_name, old.digest)] = old.tenant;
  std::vector<Entry> entries;
  for (const Token& token : tokens) {
    const Entry& entry = entries.emplace_back(Entry{DigestOf(token.text), token.tenant_name, 0});
    if (const auto alone = tenants.find(owner_of("", entry.digest)); alone != tenants.end()) {
      tenants.try_emplace(owner_of(entry.tenant_name, entry.digest), alone->second);
    }
  }
  std::set<Tenant> gone;
  for (const Entry& old : entries_) gone.insert(old.tenant);
  std::set<std::pair<decltype(Entry::digest), Tenant>> valid;
  for (Entry& entry : entries) {
    const auto [found, is_new] =
        tenants.try_emplace(owner_of(entry.tenant_name, entry.digest), next_tenant_);
    if (is_new) ++next_tenant_;
    gone.erase(entry.tenant = found->second);
    valid.emplace(entry.digest, entry.tenant);
  }
  for (const Call& call : calls_) {
    if (!valid.contains({call.entry.digest, call.entry.tenant})) call.revoke();
  }
  return {std::exchange(entries_, entries) != entries, {gone.begin(), gone.end()}};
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
