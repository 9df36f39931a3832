#include "bench/load/runner.h"

#include <fmt/format.h>
#include <unistd.h>

#include <future>
#include <thread>

#include "base/mutex.h"

namespace lossd::load {
namespace {

using std::chrono::milliseconds;

// Returns false if `stop` was set first.
bool SleepUntil(Clock::time_point time, const std::atomic<bool>& stop) {
  while (!stop && Clock::now() < time) {
    std::this_thread::sleep_until(std::min(time, Clock::now() + milliseconds(20)));
  }
  return !stop;
}

// Hands out planned starts. With a rate they are fixed in advance, whatever the server does, so a
// slow reply shows in the latency of the requests that it held up. Thread-safe.
class Arrivals {
 public:
  Arrivals(std::optional<double> rate, Clock::time_point start, double seconds, uint64_t seed)
      : rate_(rate),
        next_(start),
        end_(After(start, seconds)),
        give_up_(After(start, 2 * seconds)),
        random_(seed) {}

  std::optional<Clock::time_point> Next() {
    const Clock::time_point now = Clock::now();
    if (!rate_) return now < end_ ? std::optional(now) : std::nullopt;
    return now < give_up_ ? Draw() : std::nullopt;
  }

  int64_t CountUnsent() {
    int64_t count = 0;
    while (rate_ && Draw()) ++count;
    return count;
  }

 private:
  std::optional<Clock::time_point> Draw() {
    const MutexLock lock(mutex_);
    if (next_ < end_) next_ = After(next_, std::exponential_distribution(*rate_)(random_));
    return next_ < end_ ? std::optional(next_) : std::nullopt;
  }

  const std::optional<double> rate_;
  Mutex mutex_;
  Clock::time_point next_ ABSL_GUARDED_BY(mutex_);
  const Clock::time_point end_;
  const Clock::time_point give_up_;
  std::mt19937_64 random_ ABSL_GUARDED_BY(mutex_);
};

// One line on standard error, which a terminal sees redrawn.
class Progress {
 public:
  Progress(bool quiet, std::string title) : quiet_(quiet), title_(std::move(title)) { Show(0); }
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() {
    if (!quiet_ && terminal_) std::fputs("\r\x1b[K", stderr);
  }

  void Count(const Sample& sample) {
    ++requests_;
    tokens_ += sample.tokens;
    problems_ += sample.problem.empty() ? 0 : 1;
  }

  void Show(double seconds) {
    if (quiet_ || seconds < next_) return;
    next_ = std::floor(seconds) + 1;
    fmt::print(stderr, "{}{}: {:.0f} s, {} requests, {:.0f} tokens/s, {} failed or wrong{}",
               terminal_ ? "\r" : "", title_, seconds, requests_.load(),
               seconds > 0 ? tokens_ / seconds : 0, problems_.load(), terminal_ ? "\x1b[K" : "\n");
  }

 private:
  const bool quiet_;
  const bool terminal_ = isatty(STDERR_FILENO) != 0;
  const std::string title_;
  double next_ = 0;
  std::atomic<int64_t> requests_ = 0;
  std::atomic<int64_t> tokens_ = 0;
  std::atomic<int64_t> problems_ = 0;
};

int64_t BytesMoved(const std::vector<Caller>& callers) {
  int64_t bytes = 0;
  for (const Caller& caller : callers) bytes += caller.bytes_moved();
  return bytes;
}

}  // namespace

Measurement Runner::Run(const Point& point) {
  while (std::ssize(placements_) < point.concurrency) {
    placements_.push_back({settings_.device, CreateStream(settings_.device)});
  }
  std::vector<Caller> callers;
  callers.reserve(point.concurrency);
  for (int i = 0; i < point.concurrency; ++i) {
    callers.emplace_back(settings_, point, stock_, settings_.in_process ? &engine_ : nullptr,
                         placements_[i], i);
  }
  std::vector<std::string> transports(point.mix.size());
  for (size_t i = 0; i < point.mix.size(); ++i) transports[i] = callers[0].TransportOf(i);

  const Measurement warmup = settings_.warmup > 0 ? Phase(point, callers, true) : Measurement{};
  Measurement measured = Phase(point, callers, false);
  std::ranges::copy_if(warmup.samples, std::back_inserter(measured.wrong_in_warmup),
                       &Sample::wrong);
  measured.transports = std::move(transports);
  return measured;
}

Measurement Runner::Phase(const Point& point, std::vector<Caller>& callers, bool warmup) {
  Measurement measured{.bytes = -BytesMoved(callers)};
  Progress progress(settings_.quiet, (warmup ? "warming up" : "measuring") +
                                         (point.label.empty() ? "" : " " + point.label));
  const double seconds = warmup ? settings_.warmup : settings_.duration;
  const Clock::time_point start = Clock::now();
  Arrivals arrivals(warmup ? std::nullopt : point.rate, start, seconds, settings_.seed);

  struct {
    Mutex mutex;
    std::vector<Sample> samples ABSL_GUARDED_BY(mutex);
    double last_end ABSL_GUARDED_BY(mutex) = 0;
  } replies;
  const auto call = [&](Caller& caller) {
    // Without a rate, every client sends at least one request.
    auto planned = point.rate && !warmup ? arrivals.Next() : Clock::now();
    for (; planned && SleepUntil(*planned, stop_); planned = arrivals.Next()) {
      Sample sample = caller.Send(*planned);
      progress.Count(sample);
      const double end =
          SecondsBetween(start, sample.code ? Clock::now() : *planned) + sample.seconds;
      const MutexLock lock(replies.mutex);
      replies.last_end = std::max(replies.last_end, end);
      replies.samples.push_back(std::move(sample));
    }
  };
  std::atomic<bool> done = false;
  const auto swap = [&] {
    while (SleepUntil(After(Clock::now(), settings_.swap_seconds), done)) {
      try {
        stock_.SwapHeads();
        ++measured.swaps;
      } catch (const Error& error) {
        measured.swap_errors.emplace_back(error.what());
      }
    }
  };

  std::vector<std::future<void>> calling;
  calling.reserve(callers.size());
  for (Caller& caller : callers)
    calling.push_back(std::async(std::launch::async, call, std::ref(caller)));
  std::future<void> swapping;
  if (!warmup && settings_.swap_seconds > 0) swapping = std::async(std::launch::async, swap);
  for (const std::future<void>& each : calling) {
    while (each.wait_for(milliseconds(100)) != std::future_status::ready) {
      progress.Show(SecondsBetween(start, Clock::now()));
    }
  }
  done = true;
  if (swapping.valid()) swapping.get();
  for (std::future<void>& each : calling) each.get();
  const MutexLock lock(replies.mutex);
  measured.samples = std::move(replies.samples);
  measured.seconds = replies.last_end;

  if (point.rate && !warmup && !stop_) {
    measured.seconds = std::max(measured.seconds, seconds);
    measured.unsent = arrivals.CountUnsent();
  }
  measured.bytes += BytesMoved(callers);
  return measured;
}

}  // namespace lossd::load
