// The CPU emulates FP8: it rounds as a GPU does, and multiplies the values in fp32.

#include <algorithm>
#include <array>

#include "kernels/arrays.h"
#include "kernels/cpu/backend.h"
#include "kernels/cpu/team.h"
#include "kernels/fp8/all.h"

namespace lossd::cpu {
namespace {

// Operands are widened one panel at a time: at most 16 MiB each.
constexpr int64_t kFp8Panel = 2048;
// Every item takes at least as long as so many elements of a row kernel.
[[maybe_unused]] constexpr int64_t kLeastItemCost = 32;

template <class Kernel>
void RunItems(const Kernel& kernel) {
  const int64_t items = kernel.items();
#pragma omp parallel for schedule(static) if (items * kLeastItemCost >= kParallelFrom)
  for (int64_t item = 0; item < items; ++item) kernel.template Run<Team>(item);
}

// The panel that starts at [row, col], with the padding of its rows, as a GPU would read it.
template <class Format>
Matrix Decoded(const Fp8Matrix& in, int64_t row, int64_t col, const Matrix& room) {
  std::array<float, 256> values;
  for (uint32_t byte = 0; byte < values.size(); ++byte) values[byte] = Format::Decode(byte);
  const Matrix out = room.Rows(0, std::min(kFp8Panel, in.rows - row))
                         .Cols(0, std::min(kFp8Panel, in.depth() - col));
#pragma omp parallel for schedule(static) if (out.rows * out.cols >= kParallelFrom)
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
  for (int64_t k = 0; k < gemm.tail.depth(); k += kFp8Panel) {
    for (int64_t col = 0; col < gemm.operand.rows; col += kFp8Panel) {
      const Matrix b = Decoded<E4M3>(gemm.operand, col, k, operand_room);
      for (int64_t row = 0; row < gemm.tail.rows; row += kFp8Panel) {
        const Matrix a = Decoded<E5M2>(gemm.tail, row, k, tail_room);
        RunGemm({a, false, b, true, gemm.out.Rows(row, a.rows).Cols(col, b.rows), 1,
                 gemm.accumulate || k > 0});
      }
    }
  }
}

}  // namespace lossd::cpu
