// What the server keeps of a step between its two passes.
#pragma once

#include "engine/context.h"
#include "kernels/pending_work.h"
#include "server/store/named_heads.h"

namespace lossd {

// Made when a Forward or Compute is admitted, and used by one call at a time. After a Forward that
// asks for gradients, the client's Lease owns it until Backward takes it or the client releases it.
struct OpenStep {
  Request request;
  std::vector<HeadPtr> heads;  // pins the stored weights that it reads
  std::vector<Charge> charges;
  int64_t charged_bytes = 0;  // without the heads
  std::string run;            // the label of its training metrics
  bool repeat = false;        // it stays out of those: see Call.repeat
  bool express = false;       // both passes run on the worker for small requests

  std::optional<int64_t> rank;  // the trainer's

  // Set by Forward.
  std::shared_ptr<EngineStep> step;  // null if no gradient is wanted
  std::shared_ptr<const Loss> loss;
  bool sampled = false;
  // Work for Backward that Forward left running. Last, so that it ends before the inputs are freed.
  std::optional<PendingWork> ahead;

  int64_t GradientBytes(const std::string& name, DType dtype) const {
    const Tensor& input = request.inputs.at(name);
    return input.rows() * input.cols() * SizeOf(dtype);
  }
};

}  // namespace lossd
