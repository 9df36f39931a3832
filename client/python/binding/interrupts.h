// Lets Ctrl-C end a call that runs without the GIL.
#pragma once

#include <chrono>

namespace lossd::python {

// Lives on the stack for the length of one call, whose Context polls it.
class Interrupts {
 public:
  enum class Mode {
    kNone,
    // For the main thread: runs Python's signal handlers, and throws what they raise.
    kHandlers,
    // For autograd's GPU thread, where Python runs no handlers while the main thread waits for it:
    // notes SIGINT on its way to Python, which raises KeyboardInterrupt once the wait is over.
    kSigint,
  };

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
