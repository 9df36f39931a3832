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
  const std::vector<std::string> tokens = ParseTokens(text);
  const Access access(tokens);
  Require(!access.open(), "a file of tokens leaves the server open");
  for (int tenant = 0; tenant < std::ssize(tokens); ++tenant) {
    Require(access.Identify("Bearer " + tokens[tenant]) == tenant, "a token is another tenant's");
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
