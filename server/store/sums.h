// The gradient sums that a client keeps on the server across micro-batches.
#pragma once

#include <atomic>

#include "lossd/v1/service.pb.h"
#include "server/store/accumulator.h"
#include "server/store/id_map.h"
#include "server/store/open_step.h"

namespace lossd {

// Owned by a Lease, from the first Backward that names it until one collects it or the client
// releases it. Only the SumUpdate that has set `in_use` may touch the accumulator.
struct Sum {
  std::atomic<bool> in_use = false;
  Accumulator accumulator;
  Charge charge;
};

// One Backward's exclusive use of a Sum. The device must be done with the sum before this is
// destroyed. A sum that was collected, or that never got a term, is then removed.
class SumUpdate {
 public:
  // Finds the sum in `sums`, or makes it, with the Charge that `charge` gives for its bytes.
  // Refuses unless it has exactly the number of terms that the client expects.
  SumUpdate(const v1::Accumulation& accumulation, const OpenStep& open, IdMap<Sum>& sums,
            const std::function<Charge(int64_t)>& charge);
  SumUpdate(const SumUpdate&) = delete;
  ~SumUpdate();

  // Moves the input's gradient into the sum or, when collecting, replaces it by the total.
  void Apply(Backend& backend, TensorMap& gradients);

 private:
  const v1::Accumulation& accumulation_;
  IdMap<Sum>& sums_;
  std::shared_ptr<Sum> sum_;
  bool collected_ = false;
};

}  // namespace lossd
