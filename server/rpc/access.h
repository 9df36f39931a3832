// Who may call, and as which tenant.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "server/store/tenant.h"

namespace lossd {

// One token a line. A byte-order mark, CRLF, blank lines, lines that start with # and spaces around
// a token are passed over. No refusal quotes a token.
std::vector<std::string> ParseTokens(std::string_view text);

// Maps a call's bearer token to its tenant. Keeps only the tokens' digests. Immutable.
class Access {
 public:
  // With no tokens, every caller is tenant 0.
  explicit Access(const std::vector<std::string>& tokens);

  bool open() const { return digests_.empty(); }

  // `authorization` is the metadata's value. The time taken does not depend on how much of a token
  // is right. Throws kUnauthenticated.
  Tenant Identify(std::string_view authorization) const;

 private:
  std::vector<std::array<unsigned char, 32>> digests_;
};

// Whether a gRPC peer, such as "ipv4:127.0.0.1:4000", has one of this host's addresses.
bool IsOnThisHost(const std::string& peer);

}  // namespace lossd
