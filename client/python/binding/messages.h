// Python dicts to and from protobuf messages, so that no protobuf object reaches Python.
#pragma once

#include <google/protobuf/message.h>
#include <nanobind/nanobind.h>

namespace lossd::python {

// Keys are field names. None leaves a field unset, and enum values are their names in lower case.
void Fill(google::protobuf::Message& message, const nanobind::dict& values);

// Every field. A message or a double that is not set and has no default is None.
nanobind::dict ToDict(const google::protobuf::Message& message);

}  // namespace lossd::python
