#include "client/python/binding/interrupts.h"

#include <nanobind/nanobind.h>

#include <atomic>
#include <csignal>

#include "base/mutex.h"

namespace lossd::python {
namespace {

// Taking the GIL can cost another thread's whole time slice.
constexpr auto kPollInterval = std::chrono::milliseconds(50);

std::atomic<int> signals_seen = 0;
Mutex watch_mutex;
int watchers ABSL_GUARDED_BY(watch_mutex) = 0;
struct sigaction pythons_handler ABSL_GUARDED_BY(watch_mutex);

// A signal handler cannot take the lock. `pythons_handler` changes only while this is not
// installed.
ABSL_NO_THREAD_SAFETY_ANALYSIS void OnSigint(int number) {
  ++signals_seen;
  if (pythons_handler.sa_handler != SIG_DFL && pythons_handler.sa_handler != SIG_IGN) {
    pythons_handler.sa_handler(number);
  }
}

}  // namespace

Interrupts::Interrupts(Mode mode) : mode_(mode), signals_before_(signals_seen) {
  if (mode_ != Mode::kSigint) return;
  const MutexLock lock(watch_mutex);
  if (watchers++ > 0) return;
  sigaction(SIGINT, nullptr, &pythons_handler);
  struct sigaction ours = pythons_handler;
  ours.sa_handler = OnSigint;
  // Python's own handler is a plain one. Anything else belongs to another library.
  if ((pythons_handler.sa_flags & SA_SIGINFO) == 0) sigaction(SIGINT, &ours, nullptr);
}

Interrupts::~Interrupts() {
  if (mode_ != Mode::kSigint) return;
  const MutexLock lock(watch_mutex);
  if (--watchers == 0) sigaction(SIGINT, &pythons_handler, nullptr);
}

bool Interrupts::Poll() {
  if (mode_ != Mode::kHandlers) return mode_ == Mode::kSigint && signals_seen != signals_before_;
  const auto now = std::chrono::steady_clock::now();
  if (now - last_poll_ < kPollInterval) return false;
  last_poll_ = now;
  const nanobind::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nanobind::python_error();
  return false;
}

}  // namespace lossd::python
