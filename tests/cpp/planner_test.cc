#include "engine/planner/planner.h"

#include "base/size.h"
#include "engine/planner/budget.h"
#include "kernels/cuda/hopper/profile.h"
#include "tests/cpp/helpers.h"

namespace lossd {
namespace {

using v1::Execution;
constexpr int64_t kMiB = 1 << 20;

// A bf16 head of 128,256 by 4,096 on the fused kernels.
Problem Training(int64_t rows) {
  return {.rows = rows,
          .width = 4096,
          .vocab = 128'256,
          .element_bytes = 2,
          .costs = {.score_per_row = 12'292,
                    .tile_per_row = 8192,
                    .best_rows = 32'768,
                    .kept_alignment = 256},
          .device = cuda::hopper::kH100,
          .hidden_gradient = true,
          .weight_gradient = true,
          .gradient_bytes = (rows + 128'256) * 4096 * 2,
          .hidden_gradient_bytes = rows * 4096 * 2,
          .weight_gradient_bytes = 128'256 * 4096 * 2,
          .hidden_element_bytes = 2,
          .weight_element_bytes = 2,
          .reduced = true};
}

TEST(PlannerTest, AFrozenHeadWithATrainedAdapterGoesInChunksOfWholeWaves) {
  for (const int64_t rows : {4096, 16'384, 32'768, 100'000}) {
    Problem lora = Training(rows);
    lora.width += lora.adapter_cols = 64;
    lora.weight_gradient = false;
    lora.small_gradients = true;
    lora.weight_gradient_bytes = 0;
    lora.gradient_bytes = (rows * lora.width + lora.vocab * 64) * 2;
    const Tiling tiling = PlanStep(lora, DefaultWorkspace(lora.gradient_bytes, 0, false, {}), {});
    EXPECT_EQ(tiling.plan, Execution::ROW_CHUNKS) << rows;
    EXPECT_EQ(tiling.chunk_rows % 1024, 0) << rows;
    EXPECT_EQ(tiling.early_rows, 1024) << rows;
  }
}

TEST(PlannerTest, AShardOfTheVocabularyHasEarlyRowsInTheDefaultWorkspace) {
  Problem shard = Training(16'384);
  shard.vocab /= 8;
  shard.weight_gradient_bytes /= 8;
  shard.gradient_bytes = shard.hidden_gradient_bytes + shard.weight_gradient_bytes;
  shard.sharded = true;
  const int64_t workspace = DefaultWorkspace(shard.gradient_bytes, 0, false, {});
  const Tiling borrowing = PlanStep(shard, workspace, {});
  EXPECT_EQ(borrowing.early_rows, shard.rows);
  EXPECT_LE(borrowing.working_bytes, workspace);
  EXPECT_LE(borrowing.held_bytes, workspace + shard.weight_gradient_bytes);

  Execution limits;
  limits.set_borrow(false);
  const Tiling tiling = PlanStep(shard, workspace, limits);
  EXPECT_EQ(tiling.plan, Execution::KEEP);
  EXPECT_EQ(tiling.early_rows, 8192);
  EXPECT_EQ(tiling.early_split, 3072);
  EXPECT_EQ(tiling.gemm_rows, 4096);
  EXPECT_LE(tiling.working_bytes, workspace);
}

TEST(PlannerTest, TakesThreeProductsWheneverTheyFit) {
  EXPECT_EQ(PlanStep(Training(16'384), 5120 * kMiB, {}).plan, Execution::KEEP);
  EXPECT_EQ(PlanStep(Training(163'840), 5120 * kMiB, {}).plan, Execution::ROW_CHUNKS);
  EXPECT_EQ(PlanStep(Training(16'384), 512 * kMiB, {}).plan, Execution::KEEP_PART);

  Problem frozen = Training(16'384);
  frozen.weight_gradient = false;
  EXPECT_EQ(PlanStep(frozen, 512 * kMiB, {}).plan, Execution::FROZEN_HEAD);
  frozen.hidden_gradient = false;
  EXPECT_EQ(PlanStep(frozen, 512 * kMiB, {}).plan, Execution::DIRECT);
}

TEST(PlannerTest, KeepsPartOfWhatCannotBeChunked) {
  Problem problem = Training(163'840);
  problem.largest_group = 81'920;
  EXPECT_EQ(PlanStep(problem, 5120 * kMiB, {}).plan, Execution::KEEP_PART);
  problem = Training(163'840);
  problem.reduced = false;
  EXPECT_EQ(PlanStep(problem, 5120 * kMiB, {}).plan, Execution::KEEP_PART);

  Execution forced;
  forced.set_plan(Execution::ROW_CHUNKS);
  EXPECT_THAT([&] { PlanStep(problem, 5120 * kMiB, forced); },
              FailsWith(Code::kInvalidArgument, "got ROW_CHUNKS"));
}

TEST(PlannerTest, AChunkLeavesRoomForLargeBlocksOfLogits) {
  Problem distil = Training(81'920);
  distil.width = 2048;
  distil.gradient_bytes /= 2;
  distil.costs = {.score_per_row = 8 * distil.vocab, .best_rows = 2048, .gemms = 3};
  const Tiling plan = PlanStep(distil, 5120 * kMiB, {});
  EXPECT_EQ(plan.plan, Execution::ROW_CHUNKS);
  EXPECT_GE(plan.score_rows, 1536);
  EXPECT_GE(plan.chunk_rows, 6144);
  // The fused kernels need next to no room.
  EXPECT_GE(PlanStep(Training(163'840), 5120 * kMiB, {}).chunk_rows, 10'000);
}

TEST(PlannerTest, RecomputesTwiceOnlyTheRowsWhoseSumsDoNotFit) {
  EXPECT_EQ(PlanSweep(Training(16'384), 512 * kMiB, {}).summed_rows, 16'384);
  const Sweep borrowing = PlanSweep(Training(40'960), 512 * kMiB, {});
  EXPECT_EQ(borrowing.summed_rows, 40'960);
  EXPECT_TRUE(borrowing.rounds_first);
  // Their rounded copies stand beside the gradient, so they must fit the workspace alone.
  const int64_t rounded = PlanSweep(Training(1'000'000), 512 * kMiB, {}).summed_rows * 4096 * 2;
  EXPECT_GT(rounded, 256 * kMiB);
  EXPECT_LE(rounded, 512 * kMiB);
}

TEST(PlannerTest, HoldsNoMoreThanTheWorkspaceIfItMayNotBorrow) {
  Problem problem = Training(16'384);
  problem.reduced = false;
  Execution limits;
  EXPECT_GT(PlanStep(problem, 2048 * kMiB, limits).held_bytes, 2048 * kMiB);
  limits.set_borrow(false);
  const Tiling tiling = PlanStep(problem, 2048 * kMiB, limits);
  EXPECT_EQ(tiling.plan, Execution::KEEP_PART);
  EXPECT_LE(tiling.held_bytes, 2048 * kMiB);
}

TEST(PlannerTest, TheDefaultWorkspaceFollowsTheGradients) {
  EXPECT_EQ(DefaultWorkspace(0, 0, false, Execution::AUTO), 384 * kMiB);
  EXPECT_EQ(DefaultWorkspace(1000 * kMiB, 0, false, Execution::AUTO), 2192 * kMiB);
  EXPECT_EQ(DefaultWorkspace(100 * kMiB, 800 * kMiB, true, Execution::AUTO), 1324 * kMiB);
  EXPECT_EQ(DefaultWorkspace(0, 0, false, Execution::KEEP), 5120 * kMiB);
}

TEST(PlannerTest, KeepsMoreAsTheWorkspaceGrows) {
  Problem problem = Training(16'384);
  problem.reduced = false;
  int64_t before = 0;
  for (int64_t workspace = 384 * kMiB; workspace < 4096 * kMiB; workspace += 64 * kMiB) {
    const Tiling tiling = PlanStep(problem, workspace, {});
    const int64_t kept =
        tiling.plan == Execution::KEEP ? problem.vocab : tiling.first_cols + tiling.second_cols;
    EXPECT_GE(kept, before) << workspace;
    EXPECT_LE(kept - before, before == 0 ? problem.vocab / 4 : problem.vocab / 12) << workspace;
    before = kept;
  }
}

TEST(PlannerTest, EveryPlanStaysWithinTheWorkspace) {
  std::mt19937 engine(0);
  const auto up_to = [&](int bits) {
    return static_cast<int64_t>(std::exp2(engine() % (bits * 100) / 100.0));
  };
  for (int trial = 0; trial < 20'000; ++trial) {
    Problem problem = Training(up_to(22));
    problem.vocab = up_to(18);
    problem.weight_gradient = trial % 3 != 0;
    problem.largest_group = std::min(problem.rows, up_to(12));
    const int64_t workspace = 64'000 + up_to(35);
    const Tiling plan = PlanStep(problem, workspace, {});
    ASSERT_LE(plan.held_bytes, workspace + problem.gradient_bytes);
    ASSERT_LE(plan.working_bytes, workspace);
    ASSERT_GT(plan.score_rows, 0);
    ASSERT_TRUE(plan.plan != Execution::ROW_CHUNKS || plan.chunk_rows >= problem.largest_group);
    ASSERT_LE(PlanSweep(problem, workspace, {}).working_bytes, workspace);
  }
}

TEST(PlannerTest, AServerFormsMoreRowsEarlyIfTheyFit) {
  Problem problem = Training(16'384);
  EXPECT_EQ(PlanStep(problem, 5120 * kMiB, {}).early_rows, 2048);
  problem.served = true;
  const Tiling plan = PlanStep(problem, 5120 * kMiB, {});
  EXPECT_EQ(plan.early_rows, 7168);
  EXPECT_EQ(plan.early_split, 6144);
  EXPECT_LE(plan.working_bytes, 5120 * kMiB);
}

TEST(PlannerTest, ShardsAndStreamsGetSmallerBlocks) {
  Problem problem = Training(16'384);
  EXPECT_EQ(PlanStep(problem, 5120 * kMiB, {}).score_rows, 16'384);
  problem.sharded = true;
  problem.weight_gradient = false;
  EXPECT_EQ(PlanStep(problem, 5120 * kMiB, {}).score_rows, 16'384);  // Each rank has the rows.
  problem.served = true;
  EXPECT_EQ(PlanStep(problem, 5120 * kMiB, {}).score_rows, 8192);
  EXPECT_EQ(PlanStep(problem, 5120 * kMiB, {}).gemm_rows, 4096);
  problem.sharded = false;
  problem.streamed = true;
  EXPECT_EQ(PlanStep(problem, 5120 * kMiB, {}).score_rows, 1024);
}

TEST(PlannerTest, SamplesInChunksAfterAShortFirstOne) {
  const SampleTiling plan = PlanSample(Training(16'384), 0x1p-12, 5120 * kMiB, {}).value();
  EXPECT_EQ(plan.first_rows, 1024);
  EXPECT_EQ(plan.chunk_rows, 3840);
  EXPECT_GT(plan.slots, 4096);

  Problem frozen = Training(16'384);
  frozen.gradient_bytes = 0;
  EXPECT_LE(PlanSample(frozen, 0x1p-12, 64 * kMiB, {}).value().chunk_rows * frozen.vocab * 2,
            64 * kMiB);
  EXPECT_FALSE(PlanSample(frozen, 0x1p-12, 100'000, {}));
}

int64_t DefaultForFp8(const Problem& p) {
  return DefaultWorkspace(p.gradient_bytes, 0, false, {}) + p.vocab * p.width;
}

bool PaysIn(const Problem& problem, int64_t workspace) {
  return Fp8Pays(problem, PlanFp8(problem, workspace, {}).value(),
                 PlanStep(problem, workspace, {}));
}

TEST(PlannerTest, Fp8KeepsAsMuchOfTheTailAsFits) {
  const Problem problem = Training(16'384);
  EXPECT_EQ(PlanFp8(problem, DefaultForFp8(problem), {}).value().kept_cols, problem.vocab);
  int64_t before = 0;
  for (int64_t workspace = 512 * kMiB; workspace < 2400 * kMiB; workspace += 256 * kMiB) {
    const Fp8Tiling tiling = PlanFp8(problem, workspace, {}).value();
    EXPECT_GE(tiling.kept_cols, before);
    EXPECT_LE(tiling.working_bytes, workspace);
    EXPECT_LE(tiling.held_bytes, workspace + problem.gradient_bytes);
    EXPECT_TRUE(PaysIn(problem, workspace)) << workspace / kMiB;
    before = tiling.kept_cols;
  }
  EXPECT_EQ(before, problem.vocab);
}

TEST(PlannerTest, Fp8KeepsItsTailInTheWeightGradientOnlyIfItMayBorrow) {
  const Problem problem = Training(16'384);
  const Fp8Tiling borrowing = PlanFp8(problem, 512 * kMiB, {}).value();
  EXPECT_TRUE(borrowing.in_gradient);
  EXPECT_GT(borrowing.kept_cols, problem.vocab / 2);
  Execution limits;
  limits.set_borrow(false);
  const Fp8Tiling modest = PlanFp8(problem, 512 * kMiB, limits).value();
  EXPECT_FALSE(modest.in_gradient);
  EXPECT_LE(modest.held_bytes, 512 * kMiB);
}

TEST(PlannerTest, NoRowOfTheWeightGradientReachesALaterTokensLine) {
  for (const int64_t rows : {1, 100, 8192, 8193, 50'000}) {
    for (const int64_t row_bytes : {2, 150, 8192, 16'384}) {
      const TailLines lines = LinesInGradient(rows, 5003, 5003 * row_bytes);
      EXPECT_GE(lines.stride, std::max(rows, row_bytes));
      EXPECT_LE(lines.count * lines.stride, 5003 * row_bytes);
    }
  }
  EXPECT_EQ(LinesInGradient(8192, 5003, 5003 * 8192).count, 5003);
}

TEST(PlannerTest, Fp8RecomputesInWideSlicesWhileTheGradientHasRoomForThem) {
  const Problem problem = Training(49'152);
  const Fp8Sweep sweep = PlanFp8(problem, 512 * kMiB, {}).value().sweep;
  EXPECT_GE(sweep.SliceFrom(0, problem.vocab).cols, 4 * sweep.slice.cols);
  for (int64_t col = 0; col < problem.vocab;) {
    const Fp8Slice slice = sweep.SliceFrom(col, problem.vocab);
    const int64_t unwritten = (problem.vocab - col) * 2 * problem.width;
    EXPECT_TRUE(slice.in_gradient ? slice.cols * problem.rows < unwritten
                                  : slice.cols <= sweep.slice.cols);
    col += slice.cols;
  }
}

TEST(PlannerTest, Fp8MultipliesAFrozenHeadInForwardAndQuantisesItOnce) {
  Problem frozen = Training(32'768);
  frozen.weight_gradient = false;
  frozen.weight_gradient_bytes = 0;
  frozen.gradient_bytes = frozen.hidden_gradient_bytes;
  const Fp8Tiling tiling = PlanFp8(frozen, DefaultForFp8(frozen), {}).value();
  EXPECT_TRUE(tiling.multiplies);
  EXPECT_GE(tiling.slice_cols, frozen.vocab);
  EXPECT_TRUE(PaysIn(frozen, DefaultForFp8(frozen)));
}

TEST(PlannerTest, Fp8TakesAnyNumberOfRowsButDoesNotPayForFew) {
  const Fp8Tiling many = PlanFp8(Training(1'000'000), 512 * kMiB, {}).value();
  EXPECT_EQ(many.kept_cols, 0);
  EXPECT_LT(many.sweep.rows, 1'000'000);
  EXPECT_LE(many.sweep.working_bytes, 512 * kMiB);
  EXPECT_FALSE(PaysIn(Training(2048), 5120 * kMiB));
}

TEST(SizeTest, ReadsWhatPeopleWrite) {
  for (const char* text : {"1.5GiB", "1.5 gib", " 1536M ", "1.5Gi", "1610612736", "1610612736B"}) {
    EXPECT_EQ(ParseSize("size", text), 1536 * kMiB) << text;
  }
  EXPECT_EQ(ParseSize("size", "4GB"), 4'000'000'000);
  EXPECT_EQ(FormatSize(1536 * kMiB), "1.5GiB");
  for (const char* text : {"", "GiB", "0", "-1G", "4 gigs", "1e30", "nan", "4,5G"}) {
    EXPECT_THAT([&] { ParseSize("--flag", text); },
                FailsWith(Code::kInvalidArgument, "--flag: got"))
        << text;
  }
}

}  // namespace
}  // namespace lossd
