// Device work that must end before the memory that it reads is freed.
#pragma once

#include "kernels/backend.h"
#include "lossd/error.h"

namespace lossd {

// Work that has been enqueued on a device. It waits for the device before it is destroyed, so that
// whatever the work reads can be freed afterwards.
class PendingWork {
 public:
  explicit PendingWork(std::shared_ptr<const Event> end) : end_(std::move(end)) {}
  PendingWork(PendingWork&&) = default;
  ~PendingWork() {
    try {
      if (end_) end_->Wait();
    } catch (const Error&) {
      // A failed device runs nothing more.
    }
  }

  void Wait() const { end_->Wait(); }

 private:
  std::shared_ptr<const Event> end_;
};

}  // namespace lossd
