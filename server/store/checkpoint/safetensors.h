// The header of a safetensors file.
#pragma once

#include <istream>
#include <map>
#include <string>

#include "lossd/tensor.h"

namespace lossd::checkpoint {

struct Entry {
  std::string dtype;  // as the file spells it, such as "BF16"
  Shape shape;
  int64_t offset = 0;  // from the start of the file
  int64_t bytes = 0;
};

using Header = std::map<std::string, Entry>;

// Reads no tensor. Refuses a header that disagrees with itself or with the size of the file.
Header ReadHeader(std::istream& file);

// Type and shape. Refuses any type but BF16, F16 and F32.
Tensor LayoutOf(const std::string& name, const Entry& entry);

}  // namespace lossd::checkpoint
