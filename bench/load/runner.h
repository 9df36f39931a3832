// Drives the callers of one point: warm-up, arrivals, head swaps and progress.
#pragma once

#include "bench/load/caller.h"
#include "lossd/engine.h"

namespace lossd::load {

struct Measurement {
  std::vector<Sample> samples;
  std::vector<Sample> wrong_in_warmup;
  std::vector<std::string> transports;  // by workload
  double seconds = 0;                   // from the start to the last reply
  int64_t bytes = 0;
  int64_t unsent = 0;  // arrivals that no client reached
  int64_t swaps = 0;
  std::vector<std::string> swap_errors;
};

class Runner {
 public:
  // Setting `stop` ends a measurement early, once the requests in flight are answered.
  Runner(const Settings& settings, const std::atomic<bool>& stop)
      : settings_(settings), stop_(stop), stock_(settings), engine_(settings.workspace_bytes) {}

  Measurement Run(const Point& point);

 private:
  Measurement Phase(const Point& point, std::vector<Caller>& callers, bool warmup);

  const Settings& settings_;
  const std::atomic<bool>& stop_;
  Stock stock_;
  Engine engine_;
  std::vector<Placement> placements_;  // one for each caller, as streams are never freed
};

}  // namespace lossd::load
