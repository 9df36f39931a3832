// Who may call, and as which tenant.
#pragma once

#include <array>
#include <functional>
#include <list>
#include <string>
#include <string_view>
#include <vector>

#include "base/mutex.h"
#include "server/store/tenant.h"

namespace lossd {

struct Token {
  std::string text;
  std::string tenant_name = {};  // Without one, the token is a tenant of its own.
};

// One token a line, perhaps followed by tenant=NAME. A byte-order mark, CRLF, blank lines, lines
// that start with # and spaces around a token are passed over. No refusal quotes a token.
std::vector<Token> ParseTokens(std::string_view text);
// The same, with the flag and the file's path in its refusals.
std::vector<Token> ParseTokenFile(const std::string& path, std::string_view text);

// Maps a call's bearer token to its tenant, and ends the calls whose token is withdrawn. Keeps only
// the tokens' digests. Owned by ServerState, and outlives every Grant. Thread-safe.
class Access {
 public:
  // One call's permission. It must be dropped before what its `revoke` refers to.
  struct Grant {
    Tenant tenant;
    std::shared_ptr<void> registration;
  };

  struct Change {
    bool any = false;
    std::vector<Tenant> gone = {};  // They have no token left, and their numbers are never reused.
  };

  // With no tokens, every caller is tenant 0. Otherwise tenants are numbered from 0 in this order.
  explicit Access(const std::vector<Token>& tokens);

  bool open() const { return open_; }

  // `authorization` is the metadata's value. The time taken does not depend on how much of a token
  // is right. Throws kUnauthenticated. Replace calls `revoke` if the token stops being the
  // tenant's.
  Grant Identify(
      std::string_view authorization, std::function<void()> revoke = [] {});

  // A tenant keeps its number if its name stays. One without a name keeps it if its token stays,
  // also when that is now given a name. The order of the tokens does not matter.
  Change Replace(const std::vector<Token>& tokens);

 private:
  struct Entry {
    std::array<unsigned char, 32> digest;
    std::string tenant_name;
    Tenant tenant;

    bool operator==(const Entry&) const = default;
  };
  struct Call {
    Entry entry;
    std::function<void()> revoke;
  };

  const bool open_;
  Mutex mutex_;
  std::vector<Entry> entries_ ABSL_GUARDED_BY(mutex_);
  Tenant next_tenant_ ABSL_GUARDED_BY(mutex_) = 0;
  std::list<Call> calls_ ABSL_GUARDED_BY(mutex_);
};

// Whether a gRPC peer, such as "ipv4:127.0.0.1:4000", has one of this host's addresses.
bool IsOnThisHost(const std::string& peer);

}  // namespace lossd
