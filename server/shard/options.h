// One rank's place in a group.
#pragma once

#include <chrono>
#include <functional>
#include <string>

#include "lossd/memory.h"

namespace lossd::shard {

using Clock = std::chrono::steady_clock;

inline Clock::time_point SecondsFromNow(double seconds) {
  const std::chrono::duration<double> time(std::min(seconds, 1e8));
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(time);
}

struct Options {
  int rank = 0;
  int size = 1;
  Device device = {};
  std::string rendezvous = {};  // HOST:PORT of rank 0
  std::string secret = {};
  double join_seconds = 300;
  // A rank is lost once it has been silent, or kept the others waiting, for this long.
  double timeout_seconds = 60;

  Allocator* allocator = nullptr;  // a follower's; null: lossd's own
  // Polled while ranks are joining. May throw.
  std::function<void()> while_joining = [] {};
  // Called once, on any thread. Threads that wait for the device may never return, so the process
  // must end soon.
  std::function<void()> on_lost = [] {};
};

}  // namespace lossd::shard
