// The arithmetic that the planner's files share.
#pragma once

#include <algorithm>

#include "base/fail.h"
#include "base/size.h"
#include "engine/planner/problem.h"
#include "kernels/matrix.h"

namespace lossd {

// A limit of 0 is none.
inline int64_t Capped(int64_t size, int64_t limit) {
  return limit > 0 ? std::min(size, limit) : size;
}

// The size of the fewest, equal parts of `total` that are at most `most`, in whole tiles if it can.
inline int64_t EvenPart(const Problem& p, int64_t total, int64_t most) {
  if (most >= total) return total;
  if (most < 2 * p.device.tile) return std::max<int64_t>(most, 0);
  return RoundUp(CeilDiv(total, CeilDiv(total, most / p.device.tile * p.device.tile)),
                 p.device.tile);
}

// Rows of either gradient that fill the device once.
inline int64_t WaveRows(const Problem& p) {
  return 128 * std::max<int64_t>(p.device.wave_elements / 128 / (p.width - p.adapter_cols), 1);
}

inline int64_t KeptPerRow(const Problem& p) { return PaddedStride(p.vocab) * p.element_bytes; }
inline int64_t SumsPerRow(const Problem& p) { return PaddedStride(p.width) * 4; }
inline int64_t HiddenPerRow(const Problem& p) { return PaddedStride(p.width) * p.element_bytes; }

[[noreturn]] inline void TooSmall(const Problem& p, int64_t workspace, int64_t least) {
  Fail(Code::kResourceExhausted, "workspace: got {}, want at least {} for this head",
       FormatSize(workspace + p.reserved_bytes), FormatSize(least + p.reserved_bytes));
}

}  // namespace lossd
