#include "server/engine/executor.h"

#include "kernels/error.h"

namespace lossd {

void Context::CheckInterrupt() const {
  if (interrupted && interrupted()) throw Error(Code::kCancelled, "the call was interrupted");
}

}  // namespace lossd
