#include <algorithm>
#include <array>
#include <numeric>

#include "kernels/cpu/backend.h"
#include "kernels/cpu/team.h"
#include "kernels/fp8/product.h"
#include "kernels/sparse/kernels.h"

namespace lossd::cpu {
namespace {

struct Sum {
  float value = 0;
  void Merge(const Sum& other) { value += other.value; }
};

float Dot(const Row& a, const Row& b, float unit = 1) {
  const auto fold = [unit](Sum& sum, int /*first*/, Pack& x, Pack& y) {
    for (int i = 0; i < kPack; ++i) sum.value += (x[i] / unit) * (y[i] / unit);
  };
  return Team::Reduce<Sum>(a.cols, a, b, fold).value;
}

void Launch(const DrawPicks& draw) {
  const int cols = draw.kept.cols;
#pragma omp parallel for schedule(static) if (draw.kept.rows * cols >= kParallelFrom)
  for (int64_t row = 0; row < draw.kept.rows; ++row) {
    const float scale = draw.Scale(row);
    uint64_t position = draw.Offset(row);
    for (int first = 0; first < cols; first += kPack) {
      Pack shares = Team::Load(draw.kept[row], first);
      uint32_t chances = 0;
      for (float& share : shares.values) chances += ChanceOf(share *= scale);
      if (DrawPicks::Reaches(position, chances)) {
        draw.Walk(row, first, shares, position);
      } else {
        position += chances;
      }
    }
    draw.Finish(row, position);
  }
}

void Launch(const PackPicks& pack) {
  int64_t start = 0;
  for (int64_t row = 0; row < pack.rows && start + pack.Count(row) <= pack.capacity; ++row) {
    std::copy_n(pack.picks + row * pack.slots, pack.Count(row), pack.out + start);
    start += pack.Count(row);
  }
}

void Launch(const WeighPicks& weigh) {
  double plain = 0;
  double by_hidden = 0;
#pragma omp parallel for schedule(static) reduction(+ : plain, by_hidden) \
    if (weigh.out.count >= kParallelFrom)
  for (int64_t i = 0; i < weigh.count; ++i) {
    const PickedRow& row = weigh.rows[i];
    const Row x = weigh.hidden[row.source];
    int index = 0;
    if (row.k.target >= 0) weigh.Put(row, index++, row.k.target, row.k.entry);
    double variance = 0;
    for (const Pick& pick : std::span(row.picks, row.count)) {
      const float product = weigh.NeedsProduct(row, pick) ? Dot(x, weigh.weight[pick.column]) : 0;
      const float value = weigh.ValueOf(row, pick, product);
      weigh.Put(row, index++, pick.column, value);
      variance += weigh.VarianceOf(pick, value);
    }
    plain += variance;
    by_hidden += variance * Dot(x, x);
  }
  weigh.variances->plain += plain;
  weigh.variances->by_hidden += by_hidden;
}

void Launch(const SortByColumn& sort) {
  const auto& [in, out] = sort;
  std::fill_n(out.starts, out.count + 1, 0);
  for (int64_t i = 0; i < in.count; ++i) ++out.starts[in.columns[i]];
  // Each start begins as its line's end, and walks back.
  std::partial_sum(out.starts, out.starts + out.count + 1, out.starts);
  for (int64_t i = in.count - 1; i >= 0; --i) {
    const int32_t at = --out.starts[in.columns[i]];
    out.indices[at] = in.rows[i];
    out.values[at] = in.values[i];
  }
}

void Multiply(const SparseProduct& product, const TailProduct* tail) {
  constexpr int kStripe = 1024;  // columns that are summed at a time
  const Lines& lines = product.lines;
  const int64_t cols = product.source.cols;
  double square = 0;
#pragma omp parallel for schedule(dynamic, 16) reduction(+ : square) \
    if ((lines.entries + lines.count) * cols >= kParallelFrom)
  for (int64_t line = 0; line < lines.count; ++line) {
    const int64_t to = product.out_rows != nullptr ? product.out_rows[line] : line;
    for (int64_t start = 0; start < cols; start += kStripe) {
      const int width = std::min<int64_t>(kStripe, cols - start);
      const Matrix source = product.source.Cols(start, width);
      std::array<float, kStripe> sums;
      std::fill_n(sums.begin(), RoundUp(width, kPack), 0);
      for (int32_t at = lines.starts[line]; at < lines.starts[line + 1]; ++at) {
        const float value = lines.values[at];
        const Row from = source[lines.indices[at]];
        for (int first = 0; first < width; first += kPack) {
          Pack terms = Team::Load(from, first);
          RoundPack(product.rounding, terms);
          for (int i = 0; i < kPack; ++i) sums[first + i] += value * terms[i];
        }
      }
      const Row row{sums.data(), DType::kF32, width};
      for (int first = 0; tail != nullptr && first < width; first += kPack) {
        Pack pack = Team::Load(row, first);
        tail->AddTo<Team>(pack, line, start + first, Team::Load(tail->gemm[line], start + first));
        Team::Store(row, first, pack);
      }
      const Row out = product.out.Cols(start, width)[to];
      for (int first = 0; first < out.cols; first += kPack) {
        Team::Store(out, first, Team::Load(row, first));
      }
      const bool empty = tail == nullptr && lines.starts[line] == lines.starts[line + 1];
      if (product.square != nullptr && !empty) square += Dot(row, row, product.unit);
    }
  }
  if (product.square != nullptr) *product.square += square;
}

void Launch(const SparseProduct& product) { Multiply(product, nullptr); }
void Launch(const ProductWithTail& product) { Multiply(product, &product.tail); }

void Launch(const AddSquare& add) {
  for (int64_t row = 0; row < add.in.rows; ++row) {
    *add.square += Dot(add.in[row], add.in[row], add.unit);
  }
}

}  // namespace

void CpuBackend::Dispatch(SparseKernel kernel) {
  std::visit([](const auto* chosen) { Launch(*chosen); }, kernel);
}

}  // namespace lossd::cpu
