// What needs a clock of its own or exact inputs. tests/python/test_metrics.py drives the rest.

#include "server/telemetry/telemetry.h"

#include <google/protobuf/text_format.h>

#include "server/telemetry/busy.h"
#include "server/telemetry/logging.h"
#include "server/telemetry/runs.h"
#include "tests/cpp/helpers.h"

namespace lossd {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

RunTable::Time At(int seconds) { return RunTable::Time(std::chrono::seconds(seconds)); }

v1::Training StepOf(const std::string& text) {
  v1::Training training;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &training));
  return training;
}

std::vector<std::string> Names(RunTable& table, int seconds) {
  std::vector<std::string> names;
  for (const v1::RunSummary& run : table.List(At(seconds))) names.push_back(run.name());
  return names;
}

std::vector<double> Counters(RunTable& table, const std::string& name, int seconds = 0) {
  Families families;
  table.Collect(families, At(seconds));
  std::vector<double> values;
  for (const prometheus::MetricFamily& family : families.Take()) {
    if (family.name != name) continue;
    for (const auto& metric : family.metric) values.push_back(metric.counter.value);
  }
  return values;
}

TEST(RunTable, IdleRunsExpireWithTheirSeries) {
  RunTable table(8, 100);
  table.Observe("old", StepOf("tokens: 1"), At(0));
  table.Observe("", StepOf("tokens: 2"), At(50));
  EXPECT_THAT(Names(table, 100), ElementsAre("default", "old"));
  EXPECT_THAT(Counters(table, "lossd_run_tokens_total", 101), ElementsAre(2));
  EXPECT_THAT(Names(table, 151), ElementsAre());
}

TEST(RunTable, AFullTableKeepsItsActiveRunsAndGivesUpItsIdlest) {
  RunTable table(2, 3600);
  const v1::Training step = StepOf("tokens: 1");
  table.Observe("b", step, At(0));
  table.Observe("a", step, At(10));
  table.Observe("c", step, At(20));
  EXPECT_THAT(Names(table, 20), ElementsAre("a", "b"));
  table.Observe("c", step, At(90));
  EXPECT_THAT(Names(table, 90), ElementsAre("a", "c"));
  EXPECT_THAT(Counters(table, "lossd_dropped_steps_total", 90), ElementsAre(1));
}

TEST(RunTable, AHugeStepLeavesLaterOnesVisible) {
  RunTable table(8, 100);
  table.Observe("", StepOf("tokens: 8192 means {kl: 1e30}"), At(0));
  const double before = Counters(table, "lossd_kl_sum_total")[0];
  table.Observe("", StepOf("tokens: 1000 means {kl: 0.001}"), At(0));
  EXPECT_NEAR(Counters(table, "lossd_kl_sum_total")[0] - before, 1, 1e-5);
}

TEST(RunTable, ImpossibleStepsAreRefusedAndChangeNothing) {
  RunTable table(8, 100);
  std::string zeros = "0";
  for (size_t i = 1; i < kRatioBounds.size(); ++i) zeros += ",0";
  for (const auto& [text, message] : std::map<std::string, std::string>{
           {"tokens: -1", "tokens: got -1"},
           {"tokens: 9000000000000000000", "tokens: got 9000"},
           {"tokens: 1 examples: 0", "examples: got 0"},
           {"tokens: 1 means {loss: 1 clip_ratio: 20}", "clip_ratio: got 20"},
           {"tokens: 1 means {accuracy: -0.5}", "accuracy: got -0.5"},
           {"values {key: '' value: 1}", "values: got an empty name"},
           {"bad_step {value: 1}", "bad_step.cause: got nothing"},
           {"ratios {min: 2 max: 1 counts: [1," + zeros + "]}", "ratios.min: got 2"},
           {"tokens: 1 ratios {counts: [1]}", "ratios.counts: got 1 counts, want 20"},
           {"tokens: 1 ratios {counts: [-1," + zeros + "]}", "ratios.counts: got -1"},
           {"tokens: 1 ratios {sum: nan counts: [1," + zeros + "]}", "ratios.sum: got nan"}}) {
    const v1::Training step = StepOf(text);
    EXPECT_THAT([&] { table.Observe("", step, At(0)); },
                FailsWith(Code::kInvalidArgument, message));
  }
  EXPECT_THAT(Names(table, 0), ElementsAre());
}

TEST(RunTable, BadStepsAreLoggedOnceInTenSecondsAndTheRestCounted) {
  SetUpLogging("info", "text");
  RunTable table(8, 100);
  const auto logged_at = [&](int seconds) {
    testing::internal::CaptureStderr();
    table.Observe("", StepOf("bad_step {cause: NON_FINITE quantity: 'a\\nb'}"), At(seconds));
    return testing::internal::GetCapturedStderr();
  };
  EXPECT_THAT(logged_at(0), HasSubstr("cause=non_finite quantity=a?b"));
  EXPECT_EQ(logged_at(1) + logged_at(9), "");
  EXPECT_THAT(logged_at(10), HasSubstr("suppressed=2"));
  EXPECT_THAT(logged_at(20), Not(HasSubstr("suppressed")));
}

TEST(RecentExtremes, ASpikeStaysForAMinute) {
  RecentExtremes extremes;
  extremes.Add(0.5, 100, At(0));
  extremes.Add(0.9, 2, At(60));
  EXPECT_EQ(std::pair(extremes.min(), extremes.max()), std::pair(0.5, 100.0));
  extremes.Add(1, 1, At(62));
  EXPECT_EQ(std::pair(extremes.min(), extremes.max()), std::pair(0.9, 2.0));
}

TEST(BusyTime, OverlappingCallsCountOnceInAnyOrder) {
  BusyTime busy;
  EXPECT_EQ(busy.Add(0, 2), 2);
  EXPECT_EQ(busy.Add(1, 3), 1);
  EXPECT_EQ(busy.Add(5, 6), 1);
  EXPECT_EQ(busy.Add(8, 9), 1);
  EXPECT_EQ(busy.Add(4, 10), 4);  // a long call, beside two short ones
  EXPECT_EQ(busy.Add(5, 7), 0);
  EXPECT_EQ(busy.Add(-1, 11), 3);
}

TEST(RunLabel, OddNamesAreMadePlainAndStayApart) {
  EXPECT_EQ(RunLabel("grpo/qwen 8b"), "grpo/qwen 8b");
  EXPECT_NE(RunLabel("é"), RunLabel("ü"));
  EXPECT_THAT(RunLabel("a\nb\xff"), testing::MatchesRegex("a\\?b\\?~[0-9a-f]{8}"));
  const std::string long_name(5000, 'x');
  EXPECT_EQ(RunLabel(long_name).size(), 96);
  EXPECT_NE(RunLabel(long_name + "1"), RunLabel(long_name + "2"));
}

std::string LogOf(const CallRecord& call) {
  SetUpLogging("info", "text");
  Telemetry telemetry({.listen = "off", .slow_seconds = 1}, nullptr);
  testing::internal::CaptureStderr();
  telemetry.Record(call);
  return testing::internal::GetCapturedStderr();
}

TEST(CallLog, HasOneLineForAFailedOrSlowCallAndNoneForOthers) {
  EXPECT_EQ(LogOf({.method = "Forward", .seconds = 0.5}), "");
  EXPECT_THAT(LogOf({.method = "Forward", .run = "a b", .request_id = "r1", .seconds = 2}),
              HasSubstr("Forward was slow request_id=r1 run=\"a b\" code=OK"));
  const std::string line = LogOf({.request_id = "\n", .code = Code::kNotFound, .error = "a\nb"});
  EXPECT_THAT(line, HasSubstr("code=NOT_FOUND error=a?b"));
  EXPECT_EQ(line.find('\n'), line.size() - 1);
}

TEST(CallLog, HidesElementsButNotSizes) {
  const auto logged = [](const char* error) {
    return LogOf({.code = Code::kInvalidArgument, .error = error});
  };
  EXPECT_THAT(logged("ids[0, 3]: got 77123, want a token id"), Not(HasSubstr("77123")));
  EXPECT_THAT(logged("ids.values: got 77.123, want a value of type"), Not(HasSubstr("77.123")));
  EXPECT_THAT(logged("ids.values: got 77123 numbers, want 4"), HasSubstr("77123"));
  EXPECT_THAT(logged("weight.shape[0]: got 77123, want 4"), HasSubstr("77123"));
}

TEST(Telemetry, RefusesAnAddressThatIsMalformedOrTaken) {
  const auto start = [](const std::string& address) {
    return [address] { Telemetry({.listen = address}, nullptr); };
  };
  for (const char* address : {"", "0", ":0", "[::1]:0", "127.0.0.1:", "127.0.0.1:70000",
                              "127.0.0.1:0s", "127.0.0.1:0,127.0.0.1:0"}) {
    EXPECT_THAT(start(address), FailsWith(Code::kInvalidArgument, "--metrics-listen"));
  }
  const Telemetry first({.listen = "127.0.0.1:0"}, nullptr);
  EXPECT_THAT(start(first.address()), FailsWith(Code::kUnavailable, first.address()));
}

}  // namespace
}  // namespace lossd
