#include "lossd/sequence_group.h"

#include <barrier>
#include <future>

#include "lossd/client.h"
#include "server/rpc/server.h"
#include "tests/cpp/helpers.h"

namespace lossd {
namespace {

using testing::DoubleNear;
using testing::Pointwise;

// Two sequences of three tokens, of which the ranks hold runs of packed rows.
class SequenceGroupTest : public DeviceTest {
 protected:
  static constexpr int64_t kWidth = 8;

  // Of the rows from `first` on.
  Request Dpo(int64_t first, const std::vector<double>& offsets) {
    const auto rows = static_cast<int64_t>(offsets.back());
    const auto part = [&](const std::vector<double>& all, int64_t each) {
      return std::vector(all.begin() + first * each, all.begin() + (first + rows) * each);
    };
    const std::vector<double> hidden = Convert<double>(Random(DType::kF32, {6, kWidth}, 1));
    v1::DpoOptions options;
    options.set_use_ref_model(false);
    options.set_average_log_prob(true);
    return calls::Dpo(options,
                      {Put(Numbers(DType::kF32, {rows, kWidth}, part(hidden, kWidth))),
                       Put(Random(DType::kF32, {11, kWidth}, 2))},
                      Numbers(DType::kI64, {rows}, part({1, 2, -100, 10, 4, 0}, 1)), {},
                      Numbers(DType::kI32, {3}, offsets));
  }

  // Outputs and gradients by name.
  std::map<std::string, std::vector<double>> Run(Executor& executor, const Request& request) {
    const Context context{{GetParam()}};
    Result result = executor.Forward(request, context);
    result.outputs.merge(
        result.step->Backward(request.inputs, {{"loss", Scalar(3)}}, context).tensors);
    const std::unique_ptr<Backend> own = OpenBackend(context.placement);
    std::map<std::string, std::vector<double>> values;
    for (const auto& [name, tensor] : result.outputs) {
      values[name] = Convert<double>(OnHost(*own, tensor));
    }
    return values;
  }

  auto Start(Executor& executor, int rank, const Request& request) {
    return std::async(std::launch::async, [this, &executor, rank, request] {
      SequenceGroup group(executor, rank, [&](const std::string& bytes) {
        gathered_[rank] = bytes;
        barrier_.arrive_and_wait();
        return gathered_;
      });
      return Run(group, request);
    });
  }

 private:
  std::vector<std::string> gathered_{2};
  std::barrier<> barrier_{2};
};
LOSSD_ON_EACH_DEVICE(SequenceGroupTest);

TEST_P(SequenceGroupTest, AnEngineAndAClientGiveTheWholeBetweenThem) {
  const Server server({.listen = "127.0.0.1:0", .device = GetParam(), .telemetry = {"off"}});
  Client client(server.address());
  Engine engine;
  auto want = Run(engine, Dpo(0, {0, 3, 6}));
  auto on_first = Start(engine, 0, Dpo(0, {0, 2, 2}));
  auto on_second = Start(client, 1, Dpo(2, {0, 1, 4}));
  auto got = on_first.get();
  auto second = on_second.get();
  EXPECT_EQ(got["loss"], second["loss"]);
  got["_input"].insert(got["_input"].end(), second["_input"].begin(), second["_input"].end());
  std::ranges::transform(got["lin_weight"], second["lin_weight"], got["lin_weight"].begin(),
                         std::plus());
  for (const auto& [name, values] : want) {
    EXPECT_THAT(got[name], Pointwise(DoubleNear(1e-5), values)) << name;
  }
  EXPECT_EQ(client.Status().runs(0).steps(), 1);
}

TEST_P(SequenceGroupTest, ARefusalOnOneRankIsThrownOnBoth) {
  Engine engine;
  auto on_first = Start(engine, 0, Dpo(0, {0, 2, 2}));
  auto on_second = Start(engine, 1, Dpo(2, {1, 1, 4}));
  EXPECT_THAT([result = on_first.share()] { result.get(); },
              FailsWith(Code::kInvalidArgument, "want 0 (on rank 1 of the sequence group)"));
  EXPECT_THAT([result = on_second.share()] { result.get(); },
              FailsWith(Code::kInvalidArgument, "cu_seqlens[0]: got 1"));
}

}  // namespace
}  // namespace lossd
