// How much workspace a step gets, and what its GEMMs take of that before any plan is chosen.
#pragma once

#include <cstdint>

#include "kernels/profile.h"
#include "lossd/v1/step.pb.h"

namespace lossd {

// If no limit has been set. The sizes are those of the step's 16-bit and fp32 gradients.
int64_t DefaultWorkspace(int64_t narrow_bytes, int64_t wide_bytes, bool has_teacher,
                         v1::Execution::Plan forced);

struct GemmNeeds {
  int64_t cast_bytes = 0;      // of all weights that are not of their compute type, once cast
  int64_t gradient_bytes = 0;  // of all that Backward returns
  bool trains = false;         // any gradient is wanted
  int64_t rows = 0;
  int64_t fp32_weights = 0;  // the elements of the largest head that is multiplied in fp32
};

struct Reserve {
  double cast_share = 1;  // see GemmSettings
  int64_t split_bytes = 0;
  int64_t counted = 0;   // against the workspace; the same in both passes
  int64_t borrowed = 0;  // in Forward, from the room of the gradients
};

Reserve PlanReserve(const GemmNeeds& needs, const DeviceProfile& device, int64_t workspace,
                    bool forward);

}  // namespace lossd
