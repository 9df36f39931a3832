#include "server/losses/loss.h"

#include <algorithm>

namespace lossd {

std::vector<int32_t> Task::LivePositions() const {
  std::vector<int32_t> live = positions;
  if (!std::is_sorted(live.begin(), live.end())) std::sort(live.begin(), live.end());
  live.erase(std::unique(live.begin(), live.end()), live.end());
  return live;
}

}  // namespace lossd
