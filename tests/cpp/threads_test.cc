// What threads share in the engine. Under TSan, these look for races too.

#include <future>

#include "lossd/engine.h"
#include "server/store/head_cache.h"
#include "tests/cpp/helpers.h"
#include "wire/incoming.h"
#include "wire/outgoing.h"

namespace lossd {
namespace {

TEST(ThreadsTest, StepsAreEvictedAndDroppedWhileOthersRun) {
  Engine engine(100'000);  // for at most five of the steps
  std::atomic<int> evicted = 0;
  OnEachThread([&](int seed) {
    Request request = calls::LinearCrossEntropy(
        {}, {Random(DType::kF32, {16, 8}, seed), Random(DType::kF32, {257, 8}, seed + 9)},
        Numbers(DType::kI64, {16}, std::vector<double>(16, seed)));
    request.execution.set_plan(v1::Execution::KEEP);
    const auto backward = [&](const Result& result) {
      const Gradients gradients = result.step->Backward(request.inputs, {{"loss", Scalar(1)}}, {});
      evicted += int{gradients.report.plan() != result.report.plan()};
      return Convert<double>(gradients.tensors.at("_input"));
    };
    const std::vector<double> want = backward(Engine().Forward(request, {}));
    for (int round = 0; round < 12; ++round) {
      const Result first = engine.Forward(request, {});
      std::vector<Result> later(round % 3 * 3);
      for (Result& result : later) result = engine.Forward(request, {});
      later.clear();
      EXPECT_THAT(backward(first), testing::Pointwise(testing::DoubleNear(1e-6), want));
    }
  });
  EXPECT_GT(evicted, 0);
  EXPECT_EQ(engine.kept_bytes(), 0);
}

TEST(ThreadsTest, ACachedHeadIsItsOwnWhileOthersAreEvicted) {
  HeadCache cache(8);  // two of them
  OnEachThread([&](int thread) {
    for (int round = 0; round < 500; ++round) {
      const int number = (round + thread) % 7;
      const std::string id = std::to_string(number);
      HeadPtr head = cache.Use(0, id, &thread);
      if (!head) head = cache.Add(0, id, Scalar(number), &thread);
      cache.MakeRoom(0);
      EXPECT_EQ(cache.Find(0, id, nullptr), head);
      EXPECT_EQ(head->weight.values<float>()[0], number);
    }
    cache.ReleaseAll(&thread);
  });
  EXPECT_EQ(cache.CountsOf(0).bytes, 0);
  EXPECT_GT(cache.CountsOf(0).evictions, 0);
}

TEST(ThreadsTest, ANamedHeadIsWholeWhileItIsReplaced) {
  NamedHeads heads(1);
  OnEachThread([&](int thread) {
    const std::unique_ptr<Backend> backend = OpenBackend({});
    for (int round = 0; round < 100; ++round) {
      const Tensor weight = Numbers(DType::kF32, {1, 1}, {1.0 + thread});
      const HeadPtr own =
          heads.Put(0, MakeNamedHead(weight, {"h", "", std::nullopt, 1.0 + thread}, *backend));
      const HeadPtr latest = heads.Find(0, "h");
      EXPECT_GE(latest->version, own->version);
      EXPECT_EQ(latest->weight.values<float>()[0], latest->weight.head->logit_scale);
    }
  });
  EXPECT_EQ(heads.Find(0, "h")->version, kThreads * 100);
}

TEST(ThreadsTest, AHandoverThatIsBrokenOffIsWorthAnotherTry) {
  const wire::Handover handover("");
  std::atomic<bool> over = false;
  auto giving = std::async(std::launch::async, [&] {
    handover.Give(wire::NewSharedFile(16), "right", [&] { return over.load(); });
  });
  EXPECT_THAT([&] { wire::Handover::Take(handover.address(), "wrong"); },
              FailsWith(Code::kUnavailable, "shared memory"));
  over = true;
  EXPECT_THROW(giving.get(), Error);
}

TEST(ThreadsTest, LanesCarryEachByteOnce) {
  const std::unique_ptr<Backend> backend = OpenBackend({});
  const Tensor sent = Random(DType::kF64, {9, 100'003}, 1);
  wire::Outgoing outgoing;
  wire::Tensors announced;
  outgoing.Add("x", sent, *backend, announced["x"]);
  outgoing.Begin();
  wire::Incoming incoming(wire::AllOf(announced), *backend);
  OnEachThread([&](int thread) {
    if (thread == kThreads - 1) return outgoing.ReleaseAll();
    wire::Copier copier({});
    for (v1::Chunk chunk; outgoing.Next(copier, chunk); outgoing.Sent())
      incoming.Put(chunk, copier);
  });
  EXPECT_TRUE(outgoing.WaitUntilSent({}));
  incoming.RequireAll();
  EXPECT_EQ(std::memcmp(incoming.tensors().at("x").data, sent.data, sent.bytes()), 0);
}

}  // namespace
}  // namespace lossd
