// One simulated trainer: its connections, its stream and its requests.
#pragma once

#include <chrono>
#include <random>

#include "bench/load/stock.h"
#include "lossd/error.h"

namespace lossd::load {

using Clock = std::chrono::steady_clock;

inline double SecondsBetween(Clock::time_point from, Clock::time_point to) {
  return std::chrono::duration<double>(to - from).count();
}
inline Clock::time_point After(Clock::time_point from, double seconds) {
  return from + std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
}

// `late` is the wait for a free client, and `client` is whatever the server's four leave over.
inline constexpr std::array kStages = {"late", "client", "receive", "queue", "compute", "send"};

// One Forward with its Backward.
struct Sample {
  size_t workload = 0;  // in the mix
  int64_t tokens = 0;
  double seconds = 0;  // from the planned start
  std::array<double, kStages.size()> stages{};
  std::optional<Code> code = {};
  bool abandoned = false;  // cancelled on purpose
  bool checked = false;
  bool wrong = false;
  std::string problem = {};  // the error, or what was wrong
};

// Used by one thread at a time.
class Caller {
 public:
  // Connects, unless there is an `engine` to use instead. `index` is its rank.
  Caller(const Settings& settings, const Point& point, Stock& stock, Executor* engine,
         const Placement& placement, int index);

  // Sends a request drawn from the mix.
  Sample Send(Clock::time_point planned);

  int64_t bytes_moved() const;
  // The one that "auto" turned out to be.
  std::string TransportOf(size_t workload);

 private:
  Tensor WeightOf(const StockHead* head, Transport transport, const Context& context);
  void Exchange(const Context& context, Clock::time_point planned, Sample& sample);

  const Settings& settings_;
  const Point& point_;
  Executor* const engine_;
  const Placement placement_;
  std::unique_ptr<Backend> backend_;
  std::vector<const StockItem*> items_;  // by workload
  std::vector<int64_t> replies_;
  std::vector<double> last_seconds_;
  std::map<Transport, Client> clients_;
  // Each named head as a client last found it, with the count of swaps at that time.
  std::map<std::pair<const StockHead*, Transport>, std::pair<int64_t, Tensor>> found_;
  std::mt19937_64 random_;
  std::discrete_distribution<size_t> pick_;
};

}  // namespace lossd::load
