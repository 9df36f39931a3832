// The argument of `--head` and `lossd heads put`.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace lossd::checkpoint {

// Values that the operator states. Each replaces whatever the checkpoint says about it.
struct Overrides {
  std::optional<double> logit_scale;
  std::optional<double> softcap;      // 0: none
  std::optional<int64_t> vocab_size;  // keeps this many of the weight's first rows
};

struct HeadSpec {
  std::string name;
  std::string path;
  std::string tensor;  // empty: find the head
  Overrides overrides;
};

inline constexpr const char* kHeadSpecSyntax =
    "NAME=PATH[#TENSOR][,logit_scale=X][,softcap=X|none][,vocab_size=N]";

// A path that exists is never split, so it may itself contain '#', ',' and '='.
HeadSpec ParseHeadSpec(const std::string& text);

}  // namespace lossd::checkpoint
