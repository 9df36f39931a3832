#include "kernels/split_gemm.h"

#include <algorithm>

#include "kernels/arrays.h"
#include "kernels/rows/split.h"

namespace lossd {
namespace {

// Tensor cores round their running sum toward zero, which over a depth of 1,024 costs it
// about 2.5e-6. So a GEMM goes no deeper than its precision allows, and the panels' sums are added
// in plain fp32.
int64_t PanelDepth(int terms) { return terms == 3 ? 1024 : 2048; }

// One operand's panels. A line is a row of op(a) or a column of op(b), and runs along the depth.
class Panels {
 public:
  Panels(Backend& backend, const Matrix& source, bool depth_is_rows)
      : backend_(backend),
        source_(source),
        kernel_{
            .in = {}, .out = {}, .along_rows = depth_is_rows, .step = 0, .count = 0, .terms = {}} {}

  void AddTerm(int term) { kernel_.terms[kernel_.count++] = term; }
  int count() const { return kernel_.count; }

  void Allocate(int64_t lines, int64_t depth) {
    const int64_t all = count() * RoundUp(depth, kPack);
    room_ = kernel_.along_rows ? Scratch(backend_, DType::kBF16, all, lines)
                               : Scratch(backend_, DType::kBF16, lines, all);
  }

  // The terms one after another along the depth, in the source's orientation.
  Matrix Get(int64_t line, int64_t lines, int64_t first, int64_t depth) {
    const bool rows = kernel_.along_rows;
    const Matrix in = rows ? source_.Rows(first, depth).Cols(line, lines)
                           : source_.Rows(line, lines).Cols(first, depth);
    if (in.data == kernel_.in.data) return kernel_.out;
    kernel_.in = in;
    kernel_.step = RoundUp(depth, kPack);
    const int64_t all = count() * kernel_.step;
    kernel_.out = rows ? room_.Rows(0, all).Cols(0, lines) : room_.Rows(0, lines).Cols(0, all);
    backend_.Run(kernel_);
    return kernel_.out;
  }

 private:
  Backend& backend_;
  Matrix source_;
  SplitRows kernel_;
  Scratch room_;
};

// The size of the fewest equal panels of at most `most` lines.
int64_t PanelLines(int64_t total, int64_t most) {
  constexpr int64_t kTile = 256;
  if (most >= total) return total;
  most = std::max(most / kTile * kTile, kTile);
  return std::min(total, RoundUp(CeilDiv(total, CeilDiv(total, most)), kTile));
}

}  // namespace

void RunSplitGemm(Backend& backend, const Gemm& gemm, const Split& split) {
  Panels a(backend, gemm.a, gemm.transpose_a);
  Panels b(backend, gemm.b, !gemm.transpose_b);
  // The smallest products come first, while the running sum is still small enough to hold them.
  for (int order = split.terms - 1; order >= 0; --order) {
    for (int i = 0; i <= order; ++i) {
      if ((split.a_is_bf16 && i > 0) || (split.b_is_bf16 && i < order)) continue;
      a.AddTerm(i);
      b.AddTerm(order - i);
    }
  }
  const Matrix& out = gemm.out;
  const int64_t whole = gemm.transpose_a ? gemm.a.rows : gemm.a.cols;
  const int64_t depth = std::min(whole, PanelDepth(split.terms));
  const int64_t lines = split.scratch_bytes / (2 * PaddedStride(a.count() * RoundUp(depth, kPack)));
  const int64_t rows = PanelLines(out.rows, std::max(lines / 2, lines - out.cols));
  const int64_t cols = PanelLines(out.cols, lines - rows);
  a.Allocate(rows, depth);
  b.Allocate(cols, depth);
  for (int64_t first = 0; first < whole; first += depth) {
    const int64_t part = std::min(depth, whole - first);
    for (int64_t row = 0; row < out.rows; row += rows) {
      for (int64_t col = 0; col < out.cols; col += cols) {
        const Matrix sums =
            out.Rows(row, std::min(rows, out.rows - row)).Cols(col, std::min(cols, out.cols - col));
        backend.RunGemm({a.Get(row, sums.rows, first, part), gemm.transpose_a,
                         b.Get(col, sums.cols, first, part), gemm.transpose_b, sums, gemm.scale,
                         gemm.accumulate || first > 0});
      }
    }
  }
}

bool HoldsBf16(Backend& backend, const Matrix& matrix) {
  int32_t found = 0;
  const DeviceArray<int32_t> flag(backend, std::span(&found, 1));
  backend.Run(FindLowBits{matrix, flag.data()});
  flag.Download(backend, {&found, 1});
  return found == 0;
}

}  // namespace lossd
