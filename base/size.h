// Sizes in bytes, as people write them.
#pragma once

#include <cstdint>
#include <string>

namespace lossd {

// Reads "512MiB", "1.5 gib", "4G" or "1000". K, M, G and T, alone or before iB, are powers of
// 1,024; before B they are powers of 1,000. Refuses anything else, and 0, naming `field`.
int64_t ParseSize(const std::string& field, const std::string& text);

// "1.5GiB"
std::string FormatSize(int64_t bytes);

}  // namespace lossd
