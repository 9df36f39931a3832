#include "client/python/binding/interrupts.h"

#include <nanobind/nanobind.h>
#include <pthread.h>

#include <atomic>
#include <csignal>
#include <thread>

namespace lossd::python {
namespace {

// Taking the GIL can cost another thread's whole time slice.
constexpr auto kPollInterval = std::chrono::milliseconds(50);

std::atomic<int> signals_seen = 0;
std::atomic<bool> exiting = false;
// The GIL guards these. `pythons_handler` changes only while OnSigint is not installed.
int other_threads_calls = 0;
int watchers = 0;
struct sigaction pythons_handler;

void OnSigint(int number) {
  ++signals_seen;
  pythons_handler.sa_handler(number);
}

// The main thread may set a handler of its own at any time, which then stays.
void Watch() {
  struct sigaction now {};
  sigaction(SIGINT, nullptr, &now);
  // Python's own handler is a plain one. Anything else belongs to another library.
  const bool plain =
      (now.sa_flags & SA_SIGINFO) == 0 && now.sa_handler != SIG_DFL && now.sa_handler != SIG_IGN;
  if (!plain || now.sa_handler == OnSigint) return;
  pythons_handler = now;
  now.sa_handler = OnSigint;
  sigaction(SIGINT, &now, nullptr);
}

void StopWatching() {
  struct sigaction now {};
  sigaction(SIGINT, nullptr, &now);
  if (now.sa_handler == OnSigint) sigaction(SIGINT, &pythons_handler, nullptr);
}

[[noreturn]] void RaiseSystemExit() {
  const nanobind::gil_scoped_acquire gil;
  PyErr_SetNone(PyExc_SystemExit);  // It ends a thread without a traceback.
  throw nanobind::python_error();
}

// A forked child has none of the threads.
[[maybe_unused]] const int kForgetsAtFork =
    pthread_atfork(nullptr, nullptr, [] { other_threads_calls = watchers = 0; });

}  // namespace

void Interrupts::EndOtherThreadsCalls() {
  exiting = true;
  while (other_threads_calls > 0) {
    if (PyErr_CheckSignals() != 0) throw nanobind::python_error();
    const nanobind::gil_scoped_release released;
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
}

Interrupts::Interrupts(Mode mode) : mode_(mode), signals_before_(signals_seen) {
  if (mode_ == Mode::kHandlers) return;
  if (exiting) RaiseSystemExit();
  ++other_threads_calls;
  if (mode_ != Mode::kSigint) return;
  ++watchers;
  Watch();
}

Interrupts::~Interrupts() {
  if (mode_ != Mode::kHandlers) --other_threads_calls;
  if (mode_ == Mode::kSigint && --watchers == 0) StopWatching();
}

bool Interrupts::Poll() {
  if (mode_ != Mode::kHandlers) {
    if (exiting) RaiseSystemExit();
    return mode_ == Mode::kSigint && signals_seen != signals_before_;
  }
  const auto now = std::chrono::steady_clock::now();
  if (now - last_poll_ < kPollInterval) return false;
  last_poll_ = now;
  const nanobind::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nanobind::python_error();
  return false;
}

}  // namespace lossd::python
