// What lossd-load was asked to do. docs/load.md describes the flags.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lossd/client.h"

namespace lossd::load {

// One kind of request.
struct Workload {
  std::string loss;
  int64_t tokens;
  int64_t hidden;
  int64_t vocab;
  DType dtype = DType::kBF16;
  Transport transport;
  double share;  // of the requests, relative to the others of its mix
};

// One measurement.
struct Point {
  std::vector<Workload> mix;
  int concurrency;
  std::optional<double> rate;  // Poisson arrivals a second; unset, each client sends back to back
  std::string label;           // the values that set it apart in a sweep
};

enum class Wanted { kNone, kHidden, kAll };

struct Settings {
  std::string address;
  ClientOptions client;
  bool in_process = false;
  int64_t workspace_bytes = 0;  // in process
  Device device;                // of the clients' tensors

  std::vector<Point> points;
  int64_t sequences = 8;
  double ragged = 0;
  Wanted gradients = Wanted::kHidden;
  bool named_heads = true;

  double duration = 10;
  double warmup = 1;
  double swap_seconds = 0;  // 0: never
  double cancel_share = 0;
  int64_t check_every = 16;  // 0: never
  uint64_t seed = 0;

  std::string json;
  bool quiet = false;
};

// Refuses bad flags. Exits after --help, or a command line that cannot be parsed.
Settings ParseFlags(int argc, char** argv);

}  // namespace lossd::load
