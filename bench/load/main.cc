// The `lossd-load` command. Exits with 2 after a wrong reply, and with 1 after any other failure.

#include <fmt/format.h>

#include <csignal>
#include <fstream>
#include <iostream>

#include "base/fail.h"
#include "bench/load/results.h"

namespace lossd::load {
namespace {

std::atomic<bool> stop = false;

// The first signal ends the run with its results, and a second one ends the process.
void StopOnSignals() {
  struct sigaction action {};
  action.sa_handler = [](int) { stop = true; };
  action.sa_flags = SA_RESETHAND | SA_RESTART;
  sigaction(SIGINT, &action, nullptr);
  sigaction(SIGTERM, &action, nullptr);
}

int Main(int argc, char** argv) {
  const Settings settings = ParseFlags(argc, argv);
  const bool to_file = !settings.json.empty() && settings.json != "-";
  // Found out before the run, and without emptying the results of an earlier one.
  if (to_file && !std::ofstream(settings.json, std::ios::app)) {
    Refuse("--json: got '{}', want a file that can be written", settings.json);
  }
  StopOnSignals();
  Runner runner(settings, stop);
  std::vector<Json> runs;
  bool failed = false;
  for (const Point& point : settings.points) {
    try {
      runs.push_back(Summarize(settings, point, runner.Run(point)));
    } catch (const Error& error) {
      if (runs.empty()) throw;
      fmt::print(stderr, "lossd-load: {}: {}\n", point.label, error.what());
      failed = true;
      break;
    }
    for (const std::string problem : runs.back()["problems"]) {
      fmt::print(stderr, "lossd-load: {}\n", problem);
    }
    if (stop) break;
  }

  const Json all = Combine(runs);
  const std::string json = all.dump(2, ' ', true, Json::error_handler_t::replace) + "\n";
  (settings.json == "-" ? std::cerr : std::cout) << Table(runs);
  if (settings.json == "-") std::cout << json;
  if (to_file && !(std::ofstream(settings.json) << json << std::flush)) {
    Fail(Code::kInternal, "cannot write {}", settings.json);
  }
  if (all["wrong"] > 0) return 2;
  return failed || all["errors"] > 0 ? 1 : 0;
}

}  // namespace
}  // namespace lossd::load

int main(int argc, char** argv) {
  try {
    return lossd::load::Main(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "lossd-load: %s\n", error.what());
    return 1;
  }
}
