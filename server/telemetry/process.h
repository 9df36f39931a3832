// What this process holds of the system's resources.
#pragma once

#include <sys/resource.h>

#include <cstdint>

namespace lossd {

class Families;

// Of a resource such as RLIMIT_NOFILE. INT64_MAX if there is none.
int64_t SoftLimit(decltype(RLIMIT_NOFILE) resource);

// These two throw if no file can be opened.
int64_t OpenFiles();
void CollectProcess(Families& out);

}  // namespace lossd
