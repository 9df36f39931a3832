// The series that say what a server runs on and holds.
#pragma once

#include "lossd/v1/service.pb.h"
#include "server/telemetry/families.h"

namespace lossd {

void CollectStatus(const v1::StatusResponse& status, Families& out);

}  // namespace lossd
