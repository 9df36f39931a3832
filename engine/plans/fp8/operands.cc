#include "engine/plans/fp8/operands.h"

#include <algorithm>

#include "kernels/fp8/transpose.h"

namespace lossd {
namespace {

// Of the dither. The tail's is 0.
constexpr uint64_t kWeightKey = 1;
constexpr uint64_t kHiddenKey = 2;

// Enough items to fill a GPU. Their partial results take 6 MiB.
constexpr int64_t kMeasuringItems = 1 << 16;

// As the logits' GEMM saw them, but without a cast copy.
Term WeightRows(const BoundModel& model, int64_t first, int64_t count) {
  const CastMatrix& weight = model.weight;
  return {.source = weight.stored.Rows(first, count), .rounding = weight.rounding()};
}

}  // namespace

OperandScales::OperandScales(Backend& backend, const Term& rows, int64_t count, bool centres,
                             DType noise_type)
    : table_(backend, DType::kF32, 3, rows.source.cols), noise_(backend, noise_type, 1, count) {
  const int64_t groups = std::clamp<int64_t>(kMeasuringItems * kPack / table_.stride, 1,
                                             CeilDiv(count, kFp8Alignment));
  const Scratch room(backend, DType::kF32, 3 * groups, table_.cols);
  const FeatureRanges ranges{room.Rows(0, groups), room.Rows(groups, groups),
                             room.Rows(2 * groups, groups)};
  backend.Run(MeasureFeatures{rows, count, ranges});
  backend.Run(ChooseScales{ranges, count, centres, features()});
  backend.Run(OperandNoise{rows, features(), noise_});
}

OperandScales OperandScales::OfWeight(const BoundModel& model) {
  const int64_t vocab = model.weight.rows;
  return {model.backend, WeightRows(model, 0, vocab), vocab, true, DType::kBF16};
}

OperandScales OperandScales::OfHidden(Backend& backend, const Term& rows, int64_t count) {
  return {backend, rows, count, false, DType::kF32};
}

Fp8Scratch OperandScales::QuantiseWeight(const BoundModel& model, int64_t first_col,
                                         int64_t count) const {
  return Quantise(model.backend, WeightRows(model, first_col, count), count, kWeightKey,
                  model.options.first_token + first_col);
}

Fp8Scratch OperandScales::QuantiseHidden(Backend& backend, const Term& rows,
                                         int64_t first_row) const {
  return Quantise(backend, rows, noise_.cols, kHiddenKey, first_row);
}

Fp8Scratch OperandScales::Quantise(Backend& backend, const Term& rows, int64_t count, uint64_t key,
                                   int64_t first_row) const {
  Fp8Scratch out(backend, RoundUp(table_.cols, kFp8Alignment), count);
  backend.Run(QuantiseTransposed{rows, features(), key, first_row, out});
  return out;
}

}  // namespace lossd
