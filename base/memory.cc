#include "lossd/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>

#include "base/portable.h"
#include "lossd/error.h"

namespace lossd {
namespace {

class HostBlock : public Block {
 public:
  explicit HostBlock(int64_t bytes) {
    constexpr int64_t kHugePage = 2 << 20;
    const int64_t alignment = bytes >= 4 * kHugePage ? kHugePage : 64;
    const int64_t size = RoundUp(std::max<int64_t>(bytes, 1), alignment);
    data_.reset(std::aligned_alloc(alignment, size));
    if (!data_) throw OutOfMemory("out of host memory for " + std::to_string(bytes) + " bytes");
    // Faulting a logits matrix in by 4 KiB pages takes as long as reducing it.
    if (alignment == kHugePage) madvise(data_.get(), size, MADV_HUGEPAGE);
  }
  void* data() const override { return data_.get(); }

 private:
  std::unique_ptr<void, decltype(&std::free)> data_{nullptr, &std::free};
};

}  // namespace

Buffer AllocateOnHost(int64_t bytes) { return std::make_shared<HostBlock>(bytes); }

}  // namespace lossd
