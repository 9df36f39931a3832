// Lets Ctrl-C, and the interpreter's exit, end a call that runs without the GIL.
#pragma once

#include <chrono>

namespace lossd::python {

// Lives on the stack for the length of one call, whose Context polls it. Made and destroyed with
// the GIL.
class Interrupts {
 public:
  enum class Mode {
    // For another thread than the main one, in a program that handles SIGINT itself.
    kNone,
    // For the main thread: runs Python's signal handlers, and throws what they raise.
    kHandlers,
    // For the other threads, where Python runs no handlers. Autograd's GPU thread is one. Notes
    // SIGINT on its way to Python, which raises KeyboardInterrupt in the main thread.
    kSigint,
  };

  // For the main thread, at exit. Makes the calls of all other threads raise SystemExit, now and
  // later, and waits for them. A thread that returned from a call while the interpreter was being
  // torn down would abort the process.
  static void EndOtherThreadsCalls();

  explicit Interrupts(Mode mode);
  Interrupts(const Interrupts&) = delete;
  Interrupts& operator=(const Interrupts&) = delete;
  ~Interrupts();

  // Call it without the GIL.
  bool Poll();

 private:
  Mode mode_;
  int signals_before_;
  std::chrono::steady_clock::time_point last_poll_ = std::chrono::steady_clock::now();
};

}  // namespace lossd::python
