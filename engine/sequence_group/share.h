// The bytes that one rank of a sequence group sends to the others: a few numbers for each of its
// tokens, or the error that kept it from scoring them.
#pragma once

#include "kernels/backend.h"
#include "lossd/error.h"
#include "lossd/executor.h"

namespace lossd {

struct ShareOptions {
  bool served = false;  // the rank can feed a server's training metrics
  std::map<std::string, std::string> head_ids = {};  // of cached weights, by input
};

// `scores` are the outputs of the request's Forward with Request::scores_only, which has checked
// its inputs. Waits for them.
std::string MakeShare(const Request& request, const TensorMap& scores, Backend& backend,
                      const ShareOptions& options);

std::string MakeFailedShare(const Error& error);

// A rank's error as the other ranks throw it.
Error OnOtherRank(const Error& error, int64_t rank);

}  // namespace lossd
