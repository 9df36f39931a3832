// Three ranks as threads of this process, one of which runs short of memory.

#include <spdlog/spdlog.h>

#include "lossd/calls.h"
#include "server/shard/follower.h"
#include "server/shard/leader.h"
#include "server/shard/slices.h"
#include "server/store/accumulator.h"
#include "tests/cpp/helpers.h"

namespace lossd::shard {
namespace {

// Fails one allocation, or all from one on, and counts the blocks that are alive.
class ShortAllocator : public Allocator {
 public:
  Buffer Allocate(int64_t bytes) override {
    const int64_t left = allowed.fetch_sub(1);
    if (left == 0 && again >= 0) allowed = again.exchange(-1);
    if (left == 0 || (left < 0 && lasting)) throw OutOfMemory("out of memory");
    const Buffer block = AllocateOnHost(bytes);
    ++alive;
    return {block.get(), [this, block](Block* /*block*/) { --alive; }};
  }

  std::atomic<int64_t> allowed = INT64_MAX;
  std::atomic<int64_t> again = -1;  // allowed between that failure and a second one
  std::atomic<bool> lasting = false;
  std::atomic<int> alive = 0;
};

class GroupTest : public testing::Test {
 protected:
  static constexpr int kRanks = 3;

  void SetUp() override {
    spdlog::set_level(spdlog::level::off);
    const Link listener = Link::Listen("127.0.0.1:0");
    Options options{.size = kRanks, .rendezvous = listener.address(), .secret = "secret"};
    options.on_lost = [this] { ++losses_; };
    for (options.rank = 1; options.rank < kRanks; ++options.rank) {
      options.allocator = &allocators_[options.rank];
      followers_.emplace_back(Follow, options);
    }
    options.rank = 0;
    leader_.emplace(listener, options);
  }

  void TearDown() override {
    leader_->watchdog().Shutdown();
    followers_.clear();
    EXPECT_EQ(losses_, 0);
  }

  Request Sharded(Request request) {
    const std::unique_ptr<Backend> backend = OpenBackend({.allocator = allocators_.data()});
    const Tensor whole = request.inputs["lin_weight"];
    const Tensor& weight = request.inputs["lin_weight"] = leader_->Place(*backend, "w", whole);
    StoreBytes(*backend, weight, 0, whole.data, whole.bytes());
    return request;
  }

  std::array<ShortAllocator, kRanks> allocators_;
  std::atomic<int> losses_ = 0;
  std::optional<Leader> leader_;
  std::vector<std::jthread> followers_;
};

class ShardTest : public GroupTest, public testing::WithParamInterface<v1::Execution::Plan> {
 protected:
  ShardTest() {
    request_.execution.set_plan(GetParam());
    request_.execution.set_max_rows(3);
    // Both keep every entry of so few exact, so that they can be judged.
    if (GetParam() == v1::Execution::SAMPLED) request_.sampling.emplace().set_threshold(0x1p-60);
    if (GetParam() == v1::Execution::FP8) request_.fp8.emplace();
  }

  // The sum of two steps' weight gradients, then the hidden gradient.
  std::vector<double> EngineGradients(bool sharded) {
    const EngineContext context{{{.allocator = sharded ? allocators_.data() : nullptr}}};
    const std::unique_ptr<Backend> backend = OpenBackend(context.placement);
    const Request request = sharded ? Sharded(request_) : request_;
    const auto step = [&] {
      const EngineResult result = leader_->Forward(engine_, request, context);
      return result.step->Backward(request.inputs, {{"loss", Scalar(1)}}, context).tensors;
    };
    Accumulator sum;
    sum.Add(*backend, step().at("lin_weight"));
    const TensorMap last = step();
    std::vector<double> all =
        Convert<double>(OnHost(*backend, sum.Total(*backend, last.at("lin_weight"), DType::kF32)));
    const std::vector<double> hidden = Convert<double>(last.at("_input"));
    all.insert(all.end(), hidden.begin(), hidden.end());
    return all;
  }

  Request request_ = calls::LinearCrossEntropy(
      {}, {Random(DType::kF32, {5, 8}, 1), Random(DType::kF32, {11, 8}, 2)},
      Numbers(DType::kI64, {5}, {7, -100, 0, 10, 4}));
  StepRunner engine_{64 << 20};
};

TEST_P(ShardTest, AShortageOnOneRankIsSurvivedOrFailsThatCall) {
  const auto right = testing::Pointwise(testing::DoubleNear(1e-6), EngineGradients(false));
  for (const auto& [rank, lasting] : {std::pair(0, true), {2, true}, {1, false}}) {
    ShortAllocator& allocator = allocators_[rank];
    allocator.lasting = lasting;
    int failures = 0;
    // Until a run no longer reaches the allocation that would fail.
    for (int allowed = 0; allowed == 0 || allocator.allowed < 0; ++allowed) {
      allocator.allowed = allowed;
      try {
        ASSERT_THAT(EngineGradients(true), right) << "rank " << rank << " after " << allowed;
      } catch (const Error& error) {
        ASSERT_EQ(error.code(), Code::kResourceExhausted) << error.what();
        ++failures;
      }
    }
    EXPECT_GT(failures, lasting ? 10 : 0);
    allocator.allowed = INT64_MAX;
  }
  EXPECT_THAT(EngineGradients(true), right);
  const auto deadline = SecondsFromNow(30);
  for (const ShortAllocator& allocator : allocators_) {
    while (allocator.alive > 0 && Clock::now() < deadline) std::this_thread::yield();
    EXPECT_EQ(allocator.alive, 0);
  }
}

TEST_P(ShardTest, ACancelledCallLeavesTheGroupInStep) {
  const Request request = Sharded(request_);
  int polls = 0;
  const EngineContext context{{.interrupted = [&] { return ++polls == 2; }}};
  EXPECT_THAT([&] { leader_->Forward(engine_, request, context); },
              FailsWith(Code::kCancelled, ""));
  EXPECT_THAT(EngineGradients(true),
              testing::Pointwise(testing::DoubleNear(1e-6), EngineGradients(false)));
}

INSTANTIATE_TEST_SUITE_P(Under, ShardTest,
                         testing::Values(v1::Execution::KEEP, v1::Execution::ROW_CHUNKS,
                                         v1::Execution::RECOMPUTE, v1::Execution::SAMPLED,
                                         v1::Execution::FP8));

// The entries fit Forward's workspace but not Backward's, which shows only in the second chunk. A
// rank that fails after that chunk has not noted it, while the others have.
TEST_F(GroupTest, RanksAgreeOnSamplingAfterABackwardHasFailed) {
  constexpr int64_t kChunk = 3;
  constexpr int64_t kRows = 4 * kChunk;
  std::vector<double> hidden = Convert<double>(Random(DType::kF32, {kRows, 4}, 1));
  for (int64_t i = 0; i < std::ssize(hidden); ++i) hidden[i] *= i / 4 / kChunk == 1 ? 1 : 1000;
  Request request = calls::LinearCrossEntropy(
      {}, {HostTensor(DType::kF32, {kRows, 4}, hidden), Random(DType::kF32, {400'000, 4}, 2)},
      HostTensor(DType::kI64, {kRows}, std::vector<double>(kRows, 7)));
  const auto backward = [&](const EngineResult& result) {
    return result.step->Backward(request.inputs, {{"loss", Scalar(1)}}, EngineContext());
  };
  StepRunner engine(32 << 20);
  const Tensor right = backward(engine.Forward(request, {})).tensors.at("_input");
  request = Sharded(request);
  request.execution.set_plan(v1::Execution::SAMPLED);
  request.execution.set_max_rows(kChunk);
  request.sampling.emplace().set_threshold(0x1p-60);
  const EngineResult result = leader_->Forward(engine, request, {});
  ASSERT_EQ(result.report.plan(), v1::Execution::SAMPLED);

  // In another call, one shortage evicts the entries and a second halves the workspace.
  ShortAllocator& allocator = allocators_[1];
  allocator.allowed = 4;
  allocator.again = 0;
  leader_->Forward(engine, request, {});

  allocator.lasting = true;
  std::optional<EngineGradients> gradients;
  for (int allowed = 0; !gradients; ++allowed) {
    allocator.allowed = allowed;
    try {
      gradients = backward(result);
    } catch (const Error& error) {
      ASSERT_EQ(error.code(), Code::kResourceExhausted) << error.what();
    }
  }
  EXPECT_EQ(gradients->report.sampling().exact_because(), v1::SamplingReport::WORKSPACE);
  EXPECT_THAT(Convert<double>(gradients->tensors.at("_input")),
              testing::Pointwise(testing::DoubleNear(1e-5), Convert<double>(right)));
}

TEST(SliceTest, SlicesTileTheRowsAndTheFirstIsLargest) {
  for (int ranks = 1; ranks < 9; ++ranks) {
    for (int64_t rows = ranks; rows < 40; ++rows) {
      int64_t end = 0;
      for (int rank = 0; rank < ranks; ++rank) {
        const Slice slice = SliceOf(rows, rank, ranks);
        EXPECT_EQ(slice.first, std::exchange(end, slice.end()));
        EXPECT_THAT(SliceOf(rows, 0, ranks).rows - slice.rows, testing::AnyOf(0, 1));
      }
      EXPECT_EQ(end, rows);
    }
  }
}

}  // namespace
}  // namespace lossd::shard
