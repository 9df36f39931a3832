// Where the logits are in memory, the largest are simply selected from them. A fused GEMM has no
// such matrix, so it collects only the logits that reach a floor, and the selection is among those.
// A row's floor is one of its largest logits over a sample of the vocabulary. The rare row for
// which that is too high or too low is done again from its logits.

#include "engine/scorers/top_tokens.h"

#include <algorithm>
#include <cmath>

#include "engine/scorers/dense.h"

namespace lossd {
namespace {

// The sample is every 64th token, as a vocabulary's likely tokens tend to be neighbours.
constexpr int64_t kSampleStep = 64;

struct Filter {
  // The floor is the sample's `rank`-th largest logit. The number of a row's top k that are in the
  // sample is about Poisson distributed, and reaches `rank` for less than one row in 10^6.
  int rank;
  // As few rows have more logits than this above their floor, unless many are equal.
  int capacity;

  static std::optional<Filter> For(int64_t k, const BoundModel& model) {
    const double mean = 1.0 * k / kSampleStep;
    const int rank = std::ceil(mean + 5 * std::sqrt(mean) + 4);
    const int capacity = kSampleStep * std::ceil(rank + 8 * std::sqrt(rank) + 10);
    if (model.fused == nullptr || model.weight.rows < 4 * int64_t{capacity}) return std::nullopt;
    return Filter{rank, capacity};
  }
};

class TopFinder {
 public:
  TopFinder(const ScorerInputs& in, const BoundModel& model, RowRange rows)
      : in_(in),
        model_(model),
        backend_(in.backend),
        rows_(rows),
        k_(in.task.sets.tops),
        filter_(Filter::For(k_, model)) {
    if (filter_) TakeSample();
  }

  void Score(const RowBlock& block) const {
    const int64_t count = block.x.rows;
    DeviceArray<Candidate> top(backend_, count * k_);
    if (filter_) {
      SelectFromLogits(block, Collect(block, top.data()), top.data());
    } else {
      Scratch products = ScoreBlock(model_, block, {});
      if (!products) products = model_.Products(block.x, 0, model_.weight.rows);
      backend_.Run(SelectTop{count, k_, top.data(), products, block.options});
    }
    RefineTargets(in_, model_, rows_, block);
    if (Communicator* ranks = model_.communicator) {
      const Buffer all = ranks->Gather(backend_, top.buffer(), count * k_ * sizeof(Candidate));
      top = DeviceArray<Candidate>(backend_, count * k_);
      backend_.Run(SelectTop{.rows = count,
                             .k = k_,
                             .out = top.data(),
                             .lists = static_cast<const Candidate*>(all->data()),
                             .length = k_,
                             .parts = ranks->count()});
    }
    const DeviceArray<int32_t> positions(
        backend_, std::span(in_.task.positions).subspan(rows_.begin + block.first, count));
    const TokenSets& sets = in_.task.sets;
    backend_.Run(WriteTop{count * k_, k_, top.data(), block.stats, positions.data(),
                          static_cast<int64_t*>(in_.outputs.at(sets.top_ids_output).data),
                          static_cast<float*>(in_.outputs.at(sets.top_logp_output).data)});
  }

 private:
  void TakeSample() {
    // In whole packs, or cuBLAS takes a kernel that is four times slower.
    const int64_t size = model_.weight.rows / kSampleStep / kPack * kPack;
    const auto sample_of = [size](const Matrix& rows) {
      return Matrix{rows.data, rows.dtype, size, rows.cols, rows.stride * kSampleStep};
    };
    sample_ = Scratch(backend_, model_.weight.dtype, size, model_.width());
    CopyRows(backend_, model_.ForWeight(sample_), sample_of(model_.weight.stored));
    if (const Matrix& adapter = model_.options.adapter) {
      CopyRows(backend_, model_.ForAdapter(sample_), sample_of(adapter));
    }
    if (!model_.options.bias) return;
    sample_bias_ = Scratch(backend_, DType::kF32, 1, size);
    CopyRows(backend_, {sample_bias_.data, DType::kF32, size, 1, 1},
             {model_.options.bias.data, DType::kF32, size, 1, kSampleStep});
  }

  // [rows, rank]
  DeviceArray<Candidate> TopOfSample(const RowBlock& block) const {
    const Scratch products(backend_, DType::kF32, block.x.rows, sample_.rows);
    backend_.RunGemm({block.x, false, sample_, true, products});
    LogitOptions options = block.options;
    options.bias = sample_bias_;
    DeviceArray<Candidate> top(backend_, block.x.rows * filter_->rank);
    backend_.Run(SelectTop{block.x.rows, filter_->rank, top.data(), products, options});
    return top;
  }

  // Scores the block and fills `top`, but for the rows that it returns. Waits.
  std::vector<int32_t> Collect(const RowBlock& block, Candidate* top) const {
    const int64_t count = block.x.rows;
    const auto [rank, capacity] = *filter_;
    const DeviceArray<Candidate> floors = TopOfSample(block);
    const DeviceArray<Candidate> lists(backend_, count * capacity);
    const DeviceArray<int32_t> lengths(backend_, count);
    backend_.Zero(lengths.data(), count * sizeof(int32_t));
    ScoreBlock(model_, block, {},
               {lists.data(), capacity, lengths.data(), floors.from(rank - 1), rank});
    backend_.Run(SelectTop{.rows = count,
                           .k = k_,
                           .out = top,
                           .lists = lists.data(),
                           .length = capacity,
                           .counts = lengths.data()});
    std::vector<int32_t> found(count);
    lengths.Download(backend_, found);
    std::vector<int32_t> missed;
    for (int32_t row = 0; row < count; ++row) {
      if (found[row] < k_ || found[row] > capacity) missed.push_back(row);
    }
    return missed;
  }

  // For some of a block's rows, as many at a time as fit the room that the lists had.
  void SelectFromLogits(const RowBlock& block, std::span<const int32_t> chosen,
                        Candidate* top) const {
    const int64_t room = block.x.rows * filter_->capacity * sizeof(Candidate);
    const int64_t each = Scratch::Bytes(DType::kF32, 1, model_.weight.rows) + model_.row_bytes();
    const int64_t most = std::max<int64_t>(room / each, 1);
    for (int64_t first = 0; first < std::ssize(chosen); first += most) {
      const auto part = chosen.subspan(first, std::min(most, std::ssize(chosen) - first));
      std::vector<int32_t> rows(part.begin(), part.end());
      for (int32_t& row : rows) row += rows_.begin + block.first;
      RowView view = model_.Rows(rows);
      const Scratch products =
          model_.Products(view.Block(0, std::ssize(rows)), 0, model_.weight.rows);
      const RowOptions options = model_.OptionsOf(rows);
      const DeviceArray<int32_t> places(backend_, part);
      backend_.Run(SelectTop{products.rows, k_, top, products, options, places.data()});
    }
  }

  const ScorerInputs& in_;
  const BoundModel& model_;
  Backend& backend_;
  const RowRange rows_;
  const int k_;
  const std::optional<Filter> filter_;
  Scratch sample_;  // with a filter: the sample's rows of the weight
  Scratch sample_bias_;
};

}  // namespace

int64_t TopBytes(const Task& task, const BoundModel& model) {
  const int64_t k = task.sets.tops;
  if (k == 0) return 0;
  const int64_t lists = model.communicator != nullptr ? model.communicator->count() + 1 : 1;
  const int64_t bytes = lists * k * sizeof(Candidate);
  if (model.fused == nullptr) return bytes;
  const std::optional<Filter> filter = Filter::For(k, model);
  if (!filter) return bytes + Scratch::Bytes(DType::kF32, 1, model.weight.rows);
  return bytes + std::max<int64_t>((filter->capacity + filter->rank) * sizeof(Candidate),
                                   Scratch::Bytes(DType::kF32, 1, model.weight.rows / kSampleStep));
}

DeviceArray<RowStats> ScoreWithTop(const ScorerInputs& in, const BoundModel& model, RowRange rows,
                                   int64_t block_rows) {
  const TopFinder finder(in, model, rows);
  return ScoreBlocks(in, model, rows, block_rows,
                     [&](const RowBlock& block) { finder.Score(block); });
}

}  // namespace lossd
