// A head sharded by the trainer, whose ranks are threads. test_vocab_group.py covers every loss.

#include "lossd/vocab_group.h"

#include <barrier>
#include <future>

#include "lossd/calls.h"
#include "lossd/engine.h"
#include "tests/cpp/helpers.h"

namespace lossd {
namespace {

constexpr std::array<Slice, 3> kShards = {{{0, 5}, {5, 0}, {5, 62}}};

struct ThreadMeeting {
  std::barrier<> barrier{kShards.size()};
  std::array<std::string, kShards.size()> parts;
};

class ThreadGroup : public VocabGroup {
 public:
  ThreadGroup(ThreadMeeting& meeting, int rank) : meeting_(meeting), rank_(rank) {}

  int rank() const override { return rank_; }
  int size() const override { return kShards.size(); }

  void AllGatherOnHost(std::span<const char> own, std::span<char> all) override {
    meeting_.parts[rank_].assign(own.begin(), own.end());
    meeting_.barrier.arrive_and_wait();
    for (int from = 0; from < size(); ++from) {
      EXPECT_EQ(meeting_.parts[from].size(), own.size());
      meeting_.parts[from].copy(all.data() + from * own.size(), own.size());
    }
    meeting_.barrier.arrive_and_wait();
  }
  void AllGather(const Placement& /*placement*/, const void* own, void* all,
                 int64_t bytes) override {
    AllGatherOnHost(std::span(static_cast<const char*>(own), bytes),
                    std::span(static_cast<char*>(all), size() * bytes));
  }
  // As late as it may, so that a sum that is read or freed too early shows.
  void StartAllReduce(const Placement& /*placement*/, std::span<float> numbers) override {
    std::vector<float> all(size() * numbers.size());
    AllGather({}, numbers.data(), all.data(), numbers.size_bytes());
    pending_.emplace_back(numbers, std::move(all));
  }
  void Join(const Placement& /*placement*/) override {
    for (const auto& [numbers, all] : std::exchange(pending_, {})) {
      std::ranges::fill(numbers, 0);
      for (size_t i = 0; i < all.size(); ++i) numbers[i % numbers.size()] += all[i];
    }
  }

  bool idle() const { return pending_.empty(); }

 private:
  ThreadMeeting& meeting_;
  int rank_;
  std::vector<std::pair<std::span<float>, std::vector<float>>> pending_;
};

// Refuses one allocation.
class OneShortage : public Allocator {
 public:
  explicit OneShortage(int at) : left_(at) {}
  Buffer Allocate(int64_t bytes) override {
    if (left_-- == 0) throw OutOfMemory("one shortage");
    return AllocateOnHost(bytes);
  }
  bool happened() const { return left_ < 0; }

 private:
  int left_;
};

Tensor RowsOf(Tensor tensor, Slice slice) {
  const int64_t row_bytes = tensor.bytes() / tensor.shape[0];
  tensor.data = static_cast<char*>(tensor.data) + slice.first * row_bytes;
  tensor.shape[0] = slice.rows;
  return tensor;
}

TensorMap LossAndGradients(const Request& request, const Context& context) {
  const Result result = Engine().Forward(request, context);
  TensorMap all = result.step->Backward(request.inputs, {{"loss", Scalar(1)}}, context).tensors;
  all["loss"] = result.outputs.at("loss");
  return all;
}

TensorMap ShardOf(TensorMap tensors, int rank) {
  for (const char* name : {"lin_weight", "bias"}) {
    tensors[name] = RowsOf(tensors.at(name), kShards[rank]);
  }
  return tensors;
}

// Returns whether this rank got results, which must then be right.
bool RunRank(ThreadMeeting& meeting, int rank, Allocator* allocator, Request request,
             const TensorMap& want) {
  ThreadGroup group(meeting, rank);
  request.inputs = ShardOf(request.inputs, rank);
  TensorMap got;
  try {
    got = LossAndGradients(request, {.placement = {.allocator = allocator}, .vocab_group = &group});
  } catch (const OutOfMemory& error) {
    EXPECT_THAT(error.what(), testing::HasSubstr("one shortage (on rank"));
  }
  EXPECT_TRUE(group.idle());
  if (got.empty()) return false;
  for (const auto& [name, tensor] : ShardOf(want, rank)) {
    EXPECT_EQ(got.at(name).shape, tensor.shape) << name;
    EXPECT_THAT(Convert<double>(got.at(name)),
                testing::Pointwise(testing::DoubleNear(1e-5), Convert<double>(tensor)))
        << name;
  }
  return true;
}

TEST(VocabGroupTest, AShortageAnywhereOnOneRankIsRetriedOrFailsOnAll) {
  Request request =
      calls::LinearCrossEntropy({},
                                {Random(DType::kF32, {6, 8}, 1), Random(DType::kF32, {67, 8}, 2),
                                 Random(DType::kF32, {67}, 3)},
                                Numbers(DType::kI64, {6}, {0, 4, 5, -100, 30, 66}));
  request.execution.set_max_rows(3);
  const TensorMap want = LossAndGradients(request, {});
  int retried = 0;
  for (const int short_rank : {1, 2}) {
    for (int at = 0;; ++at) {
      OneShortage shortage(at);
      ThreadMeeting meeting;
      std::array<std::future<bool>, kShards.size()> ranks;
      for (int rank = 0; rank < std::ssize(ranks); ++rank) {
        Allocator* allocator = rank == short_rank ? &shortage : nullptr;
        ranks[rank] = std::async(std::launch::async, RunRank, std::ref(meeting), rank, allocator,
                                 request, want);
      }
      const auto succeeded = std::ranges::count_if(ranks, [](auto& rank) { return rank.get(); });
      ASSERT_THAT(succeeded, testing::AnyOf(0, 3)) << at;
      if (!shortage.happened()) break;
      retried += int{succeeded == 3};
    }
  }
  EXPECT_GT(retried, 20);
}

}  // namespace
}  // namespace lossd
