// Finds the largest logits of each row.
#pragma once

#include "kernels/rows/score.h"

namespace lossd {

inline constexpr int kMostTops = 1024;

struct alignas(8) Candidate {
  float logit;
  int32_t token;

  // A larger key is likelier, or as likely with a lower id. The key 0 stands for no candidate.
  LOSSD_HD uint64_t Key() const {
    const uint32_t bits = BitCast<uint32_t>(logit) == kSign ? 0 : BitCast<uint32_t>(logit);
    const uint32_t ordered = (bits & kSign) != 0 ? ~bits : bits | kSign;
    return uint64_t{ordered} << 32 | ~static_cast<uint32_t>(token);
  }
  LOSSD_HD static Candidate Of(uint64_t key) {
    const auto ordered = static_cast<uint32_t>(key >> 32);
    return {BitCast<float>((ordered & kSign) != 0 ? ordered & ~kSign : ~ordered),
            static_cast<int32_t>(~static_cast<uint32_t>(key))};
  }

  static constexpr uint32_t kSign = 0x80000000;
};

// Where a fused GEMM collects each row's logits that reach its floor, in no fixed order. A row's
// count goes on past the capacity, and its list is then of no use.
struct CandidateLists {
  Candidate* lists = nullptr;  // [rows, capacity], or null if none are collected
  int capacity = 0;
  int32_t* counts = nullptr;  // [rows], zeros at first
  const Candidate* floors = nullptr;
  int floor_stride = 0;

  LOSSD_HD float FloorOf(int64_t row) const { return floors[row * floor_stride].logit; }
};

// Each row's `k` largest candidates, the largest first. They come from `products` if that is
// present, and else from `parts` lists of `length`. Each backend has its own.
struct SelectTop {
  int64_t rows;
  int k;           // at most kMostTops
  Candidate* out;  // [rows, k]

  Matrix products = {};  // fp32
  LogitOptions options = {};
  const int32_t* out_rows = nullptr;  // null: the row itself

  const Candidate* lists = nullptr;  // [parts, rows, length]
  int length = 0;
  int parts = 1;
  const int32_t* counts = nullptr;  // with one part: as in CandidateLists

  LOSSD_HD int Count(int64_t row) const {
    if (products) return static_cast<int>(products.cols);
    if (counts == nullptr) return parts * length;
    return counts[row] <= length ? counts[row] : 0;
  }
  // `transform` is the row's.
  LOSSD_HD uint64_t KeyAt(int64_t row, int i, const Transform& transform) const {
    if (!products) return lists[(i / length * rows + row) * length + i % length].Key();
    const float product = static_cast<const float*>(products.data)[row * products.stride + i];
    float z[] = {ClampMasked(options.bias ? product + options.bias[0].Get(i) : product)};
    transform.Apply(z);
    return Candidate{z[0], options.first_token + i}.Key();
  }
  LOSSD_HD Candidate* Out(int64_t row) const {
    return out + (out_rows != nullptr ? out_rows[row] : row) * k;
  }
};

// Writes each of the rows' `k` candidates, by position, as an id and a log-probability.
struct WriteTop {
  int64_t count;  // rows * k
  int k;
  const Candidate* top;
  const RowStats* stats;
  const int32_t* positions;
  int64_t* ids;
  float* logp;

  LOSSD_HD void operator()(int64_t i) const {
    const int64_t row = i / k;
    const int64_t at = int64_t{positions[row]} * k + i % k;
    ids[at] = top[i].token;
    logp[at] = Unmask(top[i].logit - top[row * k].logit - stats[row].log_total);
  }
};

}  // namespace lossd
