#include "kernels/rows/refine.h"
#include "kernels/split_gemm.h"
#include "server/store/named_heads.h"
#include "tests/cpp/helpers.h"

namespace lossd {
namespace {

TEST(DTypeTest, EverySixteenBitValueSurvivesARoundTrip) {
  for (uint32_t bits = 0; bits <= 0xffff; ++bits) {
    ASSERT_TRUE(std::isnan(FromF16(bits)) || ToF16(FromF16(bits)) == bits) << bits;
    ASSERT_TRUE(std::isnan(FromBf16(bits)) || ToBf16(FromBf16(bits)) == bits) << bits;
  }
}

TEST(DTypeTest, RoundsToNearestEvenAndOverflowsToInfinity) {
  EXPECT_EQ(RoundTo(DType::kBF16, 257), 256);
  EXPECT_EQ(RoundTo(DType::kBF16, 259), 260);
  EXPECT_EQ(RoundTo(DType::kF16, 2049), 2048);
  EXPECT_EQ(RoundTo(DType::kF16, 2051), 2052);
  EXPECT_EQ(RoundTo(DType::kF16, 65519), 65504);
  EXPECT_EQ(RoundTo(DType::kF16, -65520), -INFINITY);
  EXPECT_EQ(RoundTo(DType::kF16, 0x1p-25f), 0);
  EXPECT_EQ(RoundTo(DType::kF16, 0x1.8p-24f), 0x1p-23f);
  EXPECT_TRUE(std::isnan(RoundTo(DType::kF16, NAN)));
  EXPECT_TRUE(std::isnan(RoundTo(DType::kBF16, BitCast<float>(0x7fffffff))));
}

using BackendTest = DeviceTest;
LOSSD_ON_EACH_DEVICE(BackendTest);

// Each size in turn is past the CPU's panel. The values make every sum exact.
TEST_P(BackendTest, MultipliesInEveryOrientationAndType) {
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
    for (const auto [m, n, k] : {std::array{2100, 3, 5}, {3, 2100, 5}, {3, 5, 2100}}) {
      for (const int flips : {0, 1, 2, 3}) {
        const bool flip_a = (flips & 1) != 0;
        const bool flip_b = (flips & 2) != 0;
        const Tensor a = Put(Random(dtype, flip_a ? Shape{k, m} : Shape{m, k}, 1));
        const Tensor b = Put(Random(dtype, flip_b ? Shape{n, k} : Shape{k, n}, 2));
        const Tensor out = Put(Random(DType::kF32, {m, n}, 3));
        const auto [x, y] = std::pair(Get(a), Get(b));
        std::vector<double> want = Get(out);
        for (int i = 0; i < m * n * k; ++i) {
          const auto [row, col, at] = std::tuple(i / k / n, i / k % n, i % k);
          want[row * n + col] +=
              2 * x[flip_a ? at * m + row : row * k + at] * y[flip_b ? col * k + at : at * n + col];
        }
        backend_->RunGemm({MatrixOf(a), flip_a, MatrixOf(b), flip_b, MatrixOf(out), 2, true});
        ASSERT_EQ(Get(out), want) << NameOf(dtype) << ' ' << m << ' ' << n << ' ' << flips;
      }
    }
  }
}

// The sizes are past a panel, and no whole number of packs.
TEST_P(BackendTest, ASplitGemmKeepsTheBitsThatItPromises) {
  constexpr int kM = 261;
  constexpr int kN = 3;
  constexpr int kK = 2101;
  const auto draw = [&](const Shape& shape, int seed) {
    std::mt19937 engine(seed);
    std::vector<double> values(Elements(shape));
    for (double& value : values) value = std::normal_distribution<>()(engine);
    return Put(HostTensor(DType::kF32, shape, values));
  };
  for (const bool flip : {false, true}) {
    const Tensor a = draw(flip ? Shape{kK, kM} : Shape{kM, kK}, 1);
    const Tensor b = draw(flip ? Shape{kK, kN} : Shape{kN, kK}, 2);
    EXPECT_FALSE(HoldsBf16(*backend_, MatrixOf(a)));
    const auto [x, y] = std::pair(Get(a), Get(b));
    for (const auto& [terms, bound] : {std::pair(2, 1e-5), std::pair(3, 2e-6)}) {
      const Tensor out = Put(HostTensor(DType::kF32, {kM, kN}));
      RunSplitGemm(*backend_, {MatrixOf(a), flip, MatrixOf(b), !flip, MatrixOf(out)},
                   {terms, false, false, 1 << 20});
      const std::vector<double> got = Get(out);
      double error = 0;
      for (int i = 0; i < kM * kN; ++i) {
        double want = 0;
        for (int k = 0; k < kK; ++k) {
          want += flip ? x[k * kM + i / kN] * y[k * kN + i % kN]
                       : x[i / kN * kK + k] * y[i % kN * kK + k];
        }
        error += (got[i] - want) * (got[i] - want);
      }
      EXPECT_LT(std::sqrt(error / (kM * kN * kK)), bound) << terms;
    }
  }
  EXPECT_TRUE(HoldsBf16(*backend_, MatrixOf(Put(Numbers(DType::kF32, {1, 2}, {1.5, -0x1p-20})))));
}

TEST_P(BackendTest, ScatterAddsUpAnyNumberOfRows) {
  const Tensor sums = Put(Numbers(DType::kF32, {7, 1}, {1, 2, 4, 8, 16, 32, 64}));
  const Tensor out = Put(Random(DType::kF32, {4, 1}, 1));
  const DeviceArray two(*backend_, std::vector{2.0f});
  ScatterRows(*backend_, MatrixOf(sums), std::vector{3, 3, 3, 3, 0, 1, 1}, two.data(),
              MatrixOf(out));
  EXPECT_THAT(Get(out), testing::ElementsAre(32, 192, 0, 30));
}

TEST_P(BackendTest, PinnedMemoryMayBeReusedAsSoonAsItIsUploaded) {
  constexpr int64_t kBytes = 64 << 20;  // The copy is still under way when the call could return.
  const Buffer host = backend_->AllocatePinned(kBytes);
  const Buffer device = backend_->Allocate(kBytes);
  char& last = static_cast<char*>(host->data())[kBytes - 1];
  last = 1;
  backend_->Upload(device->data(), host->data(), kBytes);
  last = 2;
  char arrived = 0;
  backend_->Download(&arrived, static_cast<char*>(device->data()) + kBytes - 1, 1);
  EXPECT_EQ(arrived, 1);
}

TEST_P(BackendTest, AnExceptionInAHostTaskIsNotLost) {
  const Tensor out = Put(Scalar(0));
  std::exception_ptr failure;
  const auto run = [&] {
    backend_->Enqueue(
        {.inputs = {},
         .outputs = {{static_cast<char*>(out.data), 4}},
         .work = [](auto /*room*/) { throw Error(Code::kInternal, "no formula"); },
         .on_failure = [&](std::exception_ptr error) { failure = std::move(error); }});
    EXPECT_TRUE(std::isnan(Get(out)[0]));  // Only a GPU comes here.
    if (failure) std::rethrow_exception(failure);
  };
  EXPECT_THAT(run, FailsWith(Code::kInternal, "no formula"));
}

TEST_P(BackendTest, SumsRaggedGroupsOfRows) {
  const Tensor in = Put(Random(DType::kBF16, {700, 301}, 1));
  const std::vector<double> values = Get(in);
  std::vector<double> want(3 * 301);
  for (int i = 0; i < 700 * 301; ++i) want[i / 301 / 300 * 301 + i % 301] += values[i];
  EXPECT_EQ(Get(GroupSums(*backend_, MatrixOf(in), 300, 3)), want);
}

TEST_P(BackendTest, ContentIdsIgnoreTheDeviceAndAlignmentButNothingElse) {
  const Tensor weight = Random(DType::kBF16, {1001, 77}, 1);
  const std::string id = ContentId(*OpenBackend({}), weight);
  EXPECT_EQ(ContentId(*backend_, Put(weight)), id);

  Tensor shifted = Allocated(*backend_, {DType::kBF16, {1002, 77}});
  shifted.data = static_cast<char*>(shifted.data) + 2;
  shifted.shape = weight.shape;
  backend_->Upload(shifted.data, weight.data, weight.bytes());
  EXPECT_EQ(ContentId(*backend_, shifted), id);

  std::set<std::string> ids = {id};
  const auto is_new = [&](const Tensor& tensor) {
    return ids.insert(ContentId(*backend_, Put(tensor))).second;
  };
  EXPECT_TRUE(is_new({DType::kF16, weight.shape, weight.data}));
  EXPECT_TRUE(is_new({DType::kBF16, {77, 1001}, weight.data}));
  const std::span<uint16_t> bits = weight.values<uint16_t>();
  for (const size_t at : {size_t{0}, size_t{40'001}, bits.size() - 1}) {
    bits[at] ^= 1;
    EXPECT_TRUE(is_new(weight));
  }
  std::swap_ranges(bits.begin(), bits.begin() + 8, bits.begin() + 8);
  EXPECT_TRUE(is_new(weight));
}

// Scores a row from products that are off as a tensor core's would be, then refines it.
TEST_P(BackendTest, RefiningRestoresTheOddsOfLargeLogits) {
  const Tensor hidden = Put(Numbers(DType::kBF16, {2, 1}, {1, 1}));
  const Tensor weight = Put(Numbers(DType::kBF16, {3, 1}, {200, 198, -50}));
  const Tensor products =
      Put(Numbers(DType::kF32, {2, 3}, {199.99, 198.01, -50, 199.99, 198.01, -50}));
  const DeviceArray targets(*backend_, std::vector<int32_t>{0, 1});
  const DeviceArray<RowStats> stats(*backend_, 2);
  const LogitOptions options{.track_from = 12};
  backend_->Run(ScoreLogits{MatrixOf(products), options, targets.data(), stats.data()});
  backend_->Run(
      RefineRows{MatrixOf(hidden), MatrixOf(weight), options, targets.data(), stats.data()});
  std::vector<RowStats> got(2);
  stats.Download(*backend_, got);
  const double logp = -std::log1p(std::exp(-2));
  EXPECT_NEAR(got[0].logp, logp, 1e-6);
  EXPECT_NEAR(got[1].logp, logp - 2, 1e-6);
  EXPECT_NEAR(got[1].rest, std::exp(logp), 1e-6);
  EXPECT_NEAR(got[1].top_prob, std::exp(logp), 1e-6);
}

}  // namespace
}  // namespace lossd
