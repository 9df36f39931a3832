// How an Error's reason crosses the wire. See ErrorReason in service.proto.
#pragma once

#include "lossd/error.h"
#include "lossd/v1/service.pb.h"

namespace lossd::wire {

// The key in a failed call's trailing metadata. Its value is the name of an ErrorReason.
inline constexpr const char* kReasonKey = "lossd-reason";
// The key in the trailing metadata of every call that ends while the server is shutting down.
inline constexpr const char* kDrainingKey = "lossd-draining";

// `reason` is not kNone.
inline std::string NameOfReason(Reason reason) {
  return v1::ErrorReason_Name(static_cast<v1::ErrorReason>(reason));
}

// kNone for a name that this version does not know.
inline Reason ParseReason(const std::string& name) {
  v1::ErrorReason reason = v1::ErrorReason_MIN;
  return v1::ErrorReason_Parse(name, &reason) ? static_cast<Reason>(reason) : Reason::kNone;
}

}  // namespace lossd::wire
