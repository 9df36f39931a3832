#include "engine/planner/budget.h"

#include <algorithm>

#include "lossd/engine.h"

namespace lossd {
namespace {

constexpr int64_t kMiB = 1 << 20;

}  // namespace

// A head that walks over chunks of logits needs this much too, so the default costs a trainer no
// more than the head that it would otherwise use: fp32 sums for each 16-bit gradient, a cast slice
// of an fp32 weight, and a chunk. With a teacher, a chunk has two models' fp32 logits.
int64_t DefaultWorkspace(int64_t narrow_bytes, int64_t wide_bytes, bool has_teacher,
                         v1::Execution::Plan forced) {
  const int64_t chunk = (has_teacher ? 1024 : 192) * kMiB;
  // These are refused where they do not fit, and whoever forces one has chosen speed over memory.
  const bool needs_room = forced == v1::Execution::KEEP || forced == v1::Execution::ROW_CHUNKS;
  return std::max(2 * narrow_bytes + wide_bytes / 8 + chunk,
                  needs_room ? kDefaultWorkspace : 384 * kMiB);
}

Reserve PlanReserve(const GemmNeeds& needs, const DeviceProfile& device, int64_t workspace,
                    bool forward) {
  Reserve reserve;
  const double work = 1.0 * needs.rows * needs.fp32_weights;
  // With few rows or thin panels, splitting the operands takes longer than it saves.
  if (device.split_from > 0 && work >= device.split_from && needs.rows >= device.tile &&
      workspace >= device.split_bytes / 2) {
    reserve.split_bytes = std::min(device.split_bytes, workspace * 3 / 8);
  }
  const int64_t left = workspace - reserve.split_bytes;
  const int64_t cast = std::min(needs.cast_bytes, needs.trains ? left / 4 : left / 8 * 5);
  // Forward may pass over the weight once for each chunk, so a whole cast is worth most there.
  if (forward) reserve.borrowed = std::min(needs.cast_bytes - cast, needs.gradient_bytes / 2);
  if (needs.cast_bytes > 0) reserve.cast_share = 1.0 * (cast + reserve.borrowed) / needs.cast_bytes;
  reserve.counted = reserve.split_bytes + cast;
  return reserve;
}

}  // namespace lossd
