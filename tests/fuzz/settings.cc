// What people type: a size, a file of tokens and a TOML file.

#include <cmath>

#include "base/size.h"
#include "lossd/error.h"
#include "server/cli/config.h"
#include "server/rpc/access.h"
#include "tests/fuzz/require.h"

namespace lossd {
namespace {

void TrySize(const std::string& text) {
  const int64_t bytes = ParseSize("size", text);
  Require(bytes > 0, "a size is not positive");
  try {
    const double shown = ParseSize("size", FormatSize(bytes));
    Require(std::fabs(shown / bytes - 1) < 2e-3, "a size changes when it is shown and read again");
  } catch (const Error& error) {
    Require(bytes > 0x1p60 * 0.998, error.what());  // rounded up, past the largest
  }
}

void TryTokens(const std::string& text) {
  const std::vector<Token> tokens = ParseTokens(text);
  Access access(tokens);
  Require(!access.open(), "a file of tokens leaves the server open");
  std::vector<Tenant> tenants;
  for (const Token& token : tokens) {
    tenants.push_back(access.Identify("Bearer " + token.text).tenant);
    for (size_t other = 0; other + 1 < tenants.size(); ++other) {
      const bool shared =
          !token.tenant_name.empty() && token.tenant_name == tokens[other].tenant_name;
      Require((tenants[other] == tenants.back()) == shared, "a token is another tenant's");
    }
  }
  Require(access.Replace({tokens.rbegin(), tokens.rend()}).gone.empty(), "a tenant is lost");
  for (size_t i = 0; i < tokens.size(); ++i) {
    Require(access.Identify("Bearer " + tokens[i].text).tenant == tenants[i],
            "a tenant depends on the order of the lines");
  }
}

void TrySettings(const std::string& text) { ParseSettings(text); }

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  for (const auto parse : {TrySize, TryTokens, TrySettings}) {
    try {
      parse({data, data + size});
    } catch (const Error& error) {
      Require(error.code() == Code::kInvalidArgument, error.what());
    }
  }
  return 0;
}

}  // namespace lossd
