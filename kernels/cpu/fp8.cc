// The CPU emulates FP8: it rounds as a GPU does, and multiplies the values in fp32.

#include <algorithm>
#include <array>

#include "kernels/arrays.h"
#include "kernels/cpu/backend.h"
#include "kernels/cpu/team.h"
#include "kernels/fp8/all.h"

namespace lossd::cpu {
namespace {

// Operands are widened one panel at a time: at most 64 KiB each.
constexpr int64_t kFp8Panel = 128;
// Every item takes at least as long as so many elements of a row kernel.
[[maybe_unused]] constexpr int64_t kLeastItemCost = 32;

template <class Kernel>
void RunItems(const Kernel& kernel) {
  const int64_t items = kernel.items();
#pragma omp parallel for schedule(static) if (items * kLeastItemCost >= kParallelFrom)
  for (int64_t item = 0; item < items; ++item) kernel.template Run<Team>(item);
}

void RunItems(const SplitTail& split) {
  const Matrix& tile = split.tile;
  const Fp8Matrix& transposed = split.transposed;
#pragma omp parallel for schedule(static) if (tile.rows * tile.cols >= kParallelFrom)
  for (int64_t row = 0; row < tile.rows; ++row) {
    const float scale = split.ScaleOf(row);
    const auto fold = [&](TailSums& sums, int first, Pack& values, Pack& noises) {
      const uint64_t bytes = split.Split(row, first, scale, values, noises, sums);
      if (split.tail) split.tail.At<uint64_t>(row, first) = bytes;
      for (int i = 0; i < kPack && first + i < transposed.rows; ++i) {
        transposed.At<uint8_t>(first + i, row) = bytes >> 8 * i;
      }
    };
    split.tallies[row].tail.Merge(
        Team::Reduce<TailSums>(RoundUp(tile.cols, kFp8Alignment), tile[row], split.noise[0], fold));
  }
  for (int64_t col = 0; col < transposed.rows; ++col) {
    uint8_t* line = &transposed.At<uint8_t>(col, 0);
    std::fill(line + transposed.cols, line + transposed.depth(), 0);
  }
}

// The panel that starts at [row, col], with the padding of its rows, as a GPU would read it.
template <class Format>
Matrix Decoded(const Fp8Matrix& in, int64_t row, int64_t col, const Matrix& room) {
  static const auto values = [] {
    std::array<float, 256> all{};
    for (uint32_t byte = 0; byte < all.size(); ++byte) all[byte] = Format::Decode(byte);
    return all;
  }();
  const Matrix out = room.Rows(0, std::min(kFp8Panel, in.rows - row))
                         .Cols(0, std::min(kFp8Panel, in.depth() - col));
  for (int64_t i = 0; i < out.rows; ++i) {
    const uint8_t* bytes = &in.At<uint8_t>(row + i, col);
    std::transform(bytes, bytes + out.cols, static_cast<float*>(out[i].data),
                   [&](uint8_t byte) { return values[byte]; });
  }
  return out;
}

}  // namespace

void CpuBackend::Dispatch(Fp8Kernel kernel) {
  std::visit([](const auto* chosen) { RunItems(*chosen); }, kernel);
}

void CpuBackend::RunFp8Gemm(const Fp8Gemm& gemm) {
  const auto room_for = [this](const Fp8Matrix& matrix) {
    return Scratch(*this, DType::kF32, std::min(kFp8Panel, matrix.rows),
                   std::min(kFp8Panel, matrix.depth()));
  };
  const Scratch tail_room = room_for(gemm.tail);
  const Scratch operand_room = room_for(gemm.operand);
  const Scratch sums_room(*this, DType::kF32, tail_room.rows, operand_room.rows);
  for (int64_t row = 0; row < gemm.tail.rows; row += kFp8Panel) {
    for (int64_t col = 0; col < gemm.operand.rows; col += kFp8Panel) {
      const Matrix out = gemm.out.Rows(row, std::min(kFp8Panel, gemm.tail.rows - row))
                             .Cols(col, std::min(kFp8Panel, gemm.operand.rows - col));
      const Matrix sums = sums_room.Rows(0, out.rows).Cols(0, out.cols);
      if (gemm.accumulate) CopyRows(*this, sums, out);
      for (int64_t k = 0; k < gemm.tail.depth(); k += kFp8Panel) {
        RunGemm({Decoded<E5M2>(gemm.tail, row, k, tail_room), false,
                 Decoded<E4M3>(gemm.operand, col, k, operand_room), true, sums, gemm.scale,
                 gemm.accumulate || k > 0});
      }
      CopyRows(*this, out, sums);
    }
  }
}

}  // namespace lossd::cpu
