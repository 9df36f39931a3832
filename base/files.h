// Files that flags and options name.
#pragma once

#include <string>

namespace lossd {

// All of it. Refuses one that cannot be read, naming `field`.
std::string ReadFile(const std::string& field, const std::string& path);

}  // namespace lossd
