#include <dnnl.h>

#include <algorithm>

#include "base/fail.h"
#include "kernels/arrays.h"
#include "kernels/cpu/backend.h"

namespace lossd::cpu {
namespace {

// 16-bit operands are widened one panel at a time: at most 16 MiB each.
constexpr int64_t kPanel = 2048;

void Sgemm(const Gemm& p) {
  const dnnl_status_t status =
      dnnl_sgemm(p.transpose_a ? 'T' : 'N', p.transpose_b ? 'T' : 'N', p.out.rows, p.out.cols,
                 p.transpose_a ? p.a.rows : p.a.cols, p.scale, static_cast<const float*>(p.a.data),
                 p.a.stride, static_cast<const float*>(p.b.data), p.b.stride, p.accumulate ? 1 : 0,
                 static_cast<float*>(p.out.data), p.out.stride);
  if (status != dnnl_success) {
    Fail(status == dnnl_out_of_memory ? Code::kResourceExhausted : Code::kInternal,
         "oneDNN's sgemm failed with status {}", static_cast<int>(status));
  }
}

// The panel of op(matrix) that starts at [row, col], in the matrix's own orientation.
Matrix PanelOf(const Matrix& matrix, bool transposed, int64_t row, int64_t col) {
  if (transposed) std::swap(row, col);
  return matrix.Rows(row, std::min(kPanel, matrix.rows - row))
      .Cols(col, std::min(kPanel, matrix.cols - col));
}

Scratch RoomForPanel(Backend& backend, const Matrix& matrix) {
  return {backend, DType::kF32, std::min(kPanel, matrix.rows), std::min(kPanel, matrix.cols)};
}

Matrix Widened(Backend& backend, const Matrix& panel, const Matrix& room) {
  const Matrix wide = room.Rows(0, panel.rows).Cols(0, panel.cols);
  CopyRows(backend, wide, panel);
  return wide;
}

}  // namespace

void CpuBackend::RunGemm(const Gemm& gemm) {
  const auto& [a, transpose_a, b, transpose_b, out, scale, accumulate] = gemm;
  if (a.dtype == DType::kF32) return Sgemm(gemm);
  const int64_t depth = transpose_a ? a.rows : a.cols;
  const Scratch a_room = RoomForPanel(*this, a);
  const Scratch b_room = RoomForPanel(*this, b);
  const Scratch out_room = out.dtype == DType::kF32 ? Scratch() : RoomForPanel(*this, out);
  for (int64_t row = 0; row < out.rows; row += kPanel) {
    for (int64_t col = 0; col < out.cols; col += kPanel) {
      const Matrix target = PanelOf(out, false, row, col);
      const Matrix sums = out_room ? out_room.Rows(0, target.rows).Cols(0, target.cols) : target;
      for (int64_t k = 0; k < depth; k += kPanel) {
        Sgemm({Widened(*this, PanelOf(a, transpose_a, row, k), a_room), transpose_a,
               Widened(*this, PanelOf(b, transpose_b, k, col), b_room), transpose_b, sums, scale,
               accumulate || k > 0});
      }
      if (out_room) CopyRows(*this, target, sums);
    }
  }
}

}  // namespace lossd::cpu
