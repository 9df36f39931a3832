#include "lossd/executor.h"

#include "lossd/error.h"

namespace lossd {

void Context::CheckInterrupt() const {
  if (interrupted && interrupted()) throw Error(Code::kCancelled, "the call was interrupted");
}

}  // namespace lossd
