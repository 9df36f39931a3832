// The CPU's Team (see rows/team.h): one thread walks the whole row.
#pragma once

#include <algorithm>

#include "kernels/matrix.h"

namespace lossd::cpu {

struct Team {
  static constexpr bool kWholePacks = false;

  static bool leader() { return true; }

  static Pack Load(const Row& row, int first) {
    Pack pack{};
    if (first + kPack > row.cols || row.dtype == DType::kF16) {
      for (int i = 0; i < kPack && first + i < row.cols; ++i) pack[i] = row.Get(first + i);
    } else if (row.dtype == DType::kF32) {
      std::copy_n(static_cast<const float*>(row.data) + first, kPack, pack.values);
    } else {
      const uint16_t* bits = static_cast<const uint16_t*>(row.data) + first;
      for (int i = 0; i < kPack; ++i) pack[i] = FromBf16(bits[i]);
    }
    return pack;
  }

  static void Store(const Row& row, int first, const Pack& pack) {
    if (first + kPack > row.cols || row.dtype == DType::kF16) {
      for (int i = 0; i < kPack; ++i) row.Set(first + i, pack[i]);
    } else if (row.dtype == DType::kF32) {
      std::copy_n(pack.values, kPack, static_cast<float*>(row.data) + first);
    } else {
      uint16_t* bits = static_cast<uint16_t*>(row.data) + first;
      for (int i = 0; i < kPack; ++i) bits[i] = ToBf16(pack[i]);
    }
  }

  template <class Function>
  static void Visit(int width, const Row& a, const Row& b, Function function) {
    VisitRange(0, width, a, b, function);
  }

  template <class State, class Function>
  static State Reduce(int width, const Row& a, const Row& b, Function function) {
    // One long fp32 sum would swallow a softmax's tail, so short ones are merged in two levels.
    constexpr int kShort = 256;
    constexpr int kLong = 32 * kShort;
    State total;
    for (int start = 0; start < width; start += kLong) {
      State middle;
      for (int begin = start; begin < std::min(width, start + kLong); begin += kShort) {
        State part;
        VisitRange(begin, std::min(width, begin + kShort), a, b,
                   [&](int first, Pack& x, Pack& y) { function(part, first, x, y); });
        middle.Merge(part);
      }
      total.Merge(middle);
    }
    return total;
  }

 private:
  template <class Function>
  static void VisitRange(int begin, int end, const Row& a, const Row& b, Function function) {
    for (int first = begin; first < end; first += kPack) {
      Pack x = Load(a, first);
      Pack y = Load(b, first);
      function(first, x, y);
    }
  }
};

}  // namespace lossd::cpu
