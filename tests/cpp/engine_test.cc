#include "lossd/engine.h"

#include "lossd/calls.h"
#include "tests/cpp/helpers.h"

namespace lossd {
namespace {

using v1::Execution;

// Measures what the engine takes, and can refuse it. New memory holds NaN, so that a read of
// something unwritten shows.
class Meter : public Allocator {
 public:
  explicit Meter(Backend& backend) : backend_(backend) {}

  Buffer Allocate(int64_t bytes) override {
    if (held + bytes > capacity) throw OutOfMemory("the meter is full");
    held += bytes;
    peak = std::max(peak, held);
    const Buffer block = backend_.Allocate(bytes);
    if (poisons) backend_.Upload(block->data(), std::string(bytes, '\xff').data(), bytes);
    return {block.get(), [this, bytes, block](Block* /*unused*/) { held -= bytes; }};
  }

  bool poisons = true;
  int64_t held = 0;
  int64_t peak = 0;
  int64_t capacity = INT64_MAX;

 private:
  Backend& backend_;
};

class EngineTest : public DeviceTest {
 protected:
  static constexpr int64_t kRows = 1500;
  static constexpr int64_t kWidth = 128;
  static constexpr int64_t kVocab = 6001;

  void SetUp() override {
    DeviceTest::SetUp();
    if (IsSkipped()) return;
    meter_.emplace(*backend_);
    context_.placement = {GetParam(), nullptr, &*meter_};
    std::vector<double> labels(kRows);
    for (int64_t i = 0; i < kRows; ++i) labels[i] = i % 7 == 0 ? -100 : i * 4;
    request_ = calls::LinearCrossEntropy(
        {},
        {Put(Random(DType::kF32, {kRows, kWidth}, 1)),
         Put(Random(DType::kF32, {kVocab, kWidth}, 2)), Put(Random(DType::kF32, {kVocab}, 3))},
        Numbers(DType::kI64, {kRows}, labels));
  }

  std::vector<double> Backward(const Result& result) {
    std::vector<double> all;
    for (const auto& [name, tensor] :
         result.step->Backward(request_.inputs, {{"loss", Scalar(kRows)}}, context_).tensors) {
      const std::vector<double> values = Get(tensor);
      all.insert(all.end(), values.begin(), values.end());
    }
    return all;
  }

  static void ExpectNear(const std::vector<double>& got, const std::vector<double>& want) {
    ASSERT_EQ(got.size(), want.size());
    for (size_t i = 0; i < got.size(); ++i) ASSERT_NEAR(got[i], want[i], 1e-4) << i;
  }

  std::optional<Meter> meter_;
  Context context_;
  Request request_;
};
LOSSD_ON_EACH_DEVICE(EngineTest);

TEST_P(EngineTest, TakesNoMoreThanItsWorkspaceAndGradients) {
  const std::vector<double> want = Backward(Engine().Forward(request_, context_));
  constexpr int64_t kGradients = ((kRows + kVocab) * kWidth + kVocab) * 4;
  // Statistics, indices and the bias in fp32; and on a GPU cuBLAS's own scratch.
  const int64_t beside = 128 * kRows + 12 * kVocab + (GetParam().is_cpu() ? 0 : 32 << 20);
  std::set<Execution::Plan> plans;
  for (const int64_t workspace : {100'000, 1'000'000, 8'000'000, 35'000'000, 80'000'000}) {
    meter_->peak = 0;
    const Result result = Engine(workspace).Forward(request_, context_);
    ExpectNear(Backward(result), want);
    EXPECT_LE(meter_->peak, workspace + kGradients + beside) << workspace;
    plans.insert(result.report.plan());
  }
  EXPECT_GE(plans.size(), 3);
  EXPECT_EQ(meter_->held, 0);
}

// No padding that a GEMM reads may be left unwritten, so the width is not a whole number of packs.
TEST_P(EngineTest, TheFp8PlanTakesNoMoreThanItsWorkspaceAndGradients) {
  if (!backend_->MultipliesFp8()) GTEST_SKIP() << "needs a GPU with FP8";
  constexpr int64_t kRagged = 75;
  request_.inputs["_input"] = Put(Random(DType::kF32, {kRows, kRagged}, 1));
  request_.inputs["lin_weight"] = Put(Random(DType::kF32, {kVocab, kRagged}, 2));
  for (const bool trains_head : {true, false}) {
    if (!trains_head) request_.gradients = {{"_input", DType::kF32}};
    const std::vector<double> want = Backward(Engine().Forward(request_, context_));
    Request request = request_;
    request.fp8.emplace();
    request.execution.set_plan(Execution::FP8);
    const int64_t beside =
        std::ssize(want) * 4 + 128 * kRows + 14 * kVocab + (GetParam().is_cpu() ? 0 : 32 << 20);
    for (const int64_t workspace : {2'000'000, 16'000'000, 80'000'000}) {
      meter_->peak = 0;
      const Gradients gradients =
          Engine(workspace)
              .Forward(request, context_)
              .step->Backward(request.inputs, {{"loss", Scalar(kRows)}}, context_);
      EXPECT_EQ(gradients.report.plan(), Execution::FP8) << workspace;
      double miss = 0;
      double size = 0;
      for (size_t i = 0; const auto& [name, tensor] : gradients.tensors) {
        for (const double got : Get(tensor)) {
          miss += (got - want[i]) * (got - want[i]);
          size += want[i] * want[i];
          ++i;
        }
      }
      EXPECT_LT(std::sqrt(miss / size), 2.5e-3) << workspace;
      EXPECT_LE(meter_->peak, workspace + beside) << workspace << ' ' << trains_head;
    }
  }
  EXPECT_EQ(meter_->held, 0);
}

// Plans borrow the room of 16-bit gradients, and of the fp32 gradient of a weight that is cast.
TEST_P(EngineTest, GivesBackTheRoomThatItBorrows) {
  if (GetParam().is_cpu()) GTEST_SKIP() << "needs a GPU";
  meter_->poisons = false;
  const Tensor hidden = Put(Random(DType::kBF16, {4 * kRows, 8 * kWidth}, 1));
  const Tensor ids = Numbers(DType::kI64, {4 * kRows}, std::vector<double>(4 * kRows, 5));
  const Tensor upstream = Random(DType::kF32, {4 * kRows}, 3);
  for (const auto& [dtype, trained] :
       {std::pair(DType::kBF16, true), {DType::kBF16, false}, {DType::kF32, true}}) {
    const Tensor weight = Put(Random(dtype, {8 * kVocab, 8 * kWidth}, 2));
    const Request request = calls::Logprobs({}, {hidden, weight, {}, true, trained}, ids);
    const int64_t beside =
        hidden.bytes() + (trained ? weight.bytes() : 0) + 256 * 4 * kRows + (32 << 20);
    for (int64_t workspace = 16 << 20; workspace < 1 << 30; workspace *= 2) {
      meter_->peak = 0;
      Engine(workspace)
          .Forward(request, context_)
          .step->Backward(request.inputs, {{"logp", upstream}}, context_);
      EXPECT_LE(meter_->peak, workspace + beside) << workspace << ' ' << NameOf(dtype) << trained;
    }
  }
}

TEST_P(EngineTest, AFrozenHeadCostsNoBufferOfItsSize) {
  if (!GetParam().is_cpu()) GTEST_SKIP() << "cuBLAS's scratch is larger than this head";
  request_.gradients = {{"_input", DType::kF32}};
  Backward(Engine(1'500'000).Forward(request_, context_));
  EXPECT_LT(meter_->peak, kVocab * kWidth * 4);
}

TEST_P(EngineTest, KeepsNothingWithoutGradients) {
  request_.gradients.clear();
  Engine engine;
  EXPECT_EQ(engine.Forward(request_, context_).step, nullptr);
  EXPECT_EQ(engine.kept_bytes() + meter_->held, 0);
}

TEST_P(EngineTest, MakesDoWithLessWhenMemoryIsShort) {
  if (!GetParam().is_cpu()) GTEST_SKIP() << "cuBLAS's scratch is larger than this limit";
  Engine engine;
  const std::vector<double> want = Backward(engine.Forward(request_, context_));
  meter_->capacity = 28'000'000;
  const Result result = engine.Forward(request_, context_);
  EXPECT_NE(result.report.plan(), Execution::KEEP);
  ExpectNear(Backward(result), want);
}

TEST_P(EngineTest, AFailedCallHoldsNothingAndTheNextSucceeds) {
  Engine engine;
  meter_->capacity = 100'000;
  EXPECT_THAT([&] { engine.Forward(request_, context_); },
              FailsWith(Code::kResourceExhausted, "the meter is full"));
  meter_->capacity = INT64_MAX;

  int polls = 0;
  Context impatient{context_.placement, [&] { return ++polls > 2; }};
  request_.execution.set_max_rows(100);
  EXPECT_THAT([&] { engine.Forward(request_, impatient); }, FailsWith(Code::kCancelled, ""));
  EXPECT_EQ(engine.kept_bytes() + meter_->held, 0);
  EXPECT_EQ(engine.Forward(request_, context_).report.plan(), Execution::KEEP);
}

TEST_P(EngineTest, ACallFromInsideACallIsRefusedRatherThanLeftWaiting) {
  Engine engine;
  const Context nesting{context_.placement,
                        [&] { return engine.Forward(request_, context_).step == nullptr; }};
  EXPECT_THAT([&] { engine.Forward(request_, nesting); },
              FailsWith(Code::kFailedPrecondition, "during a call"));
}

TEST_P(EngineTest, BackwardRefusesInputsOfAnotherShape) {
  const Result result = Engine().Forward(request_, context_);
  request_.inputs["lin_weight"].shape[0] -= 1;
  EXPECT_THAT([&] { Backward(result); }, FailsWith(Code::kInvalidArgument, "lin_weight"));
}

}  // namespace
}  // namespace lossd
