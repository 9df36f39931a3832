// The 8-bit formats, and the kernels that lay their matrices out and multiply them.

#include <set>

#include "engine/plans/fp8/operands.h"
#include "kernels/fp8/tail.h"
#include "kernels/fp8/transpose.h"
#include "tests/cpp/helpers.h"

namespace lossd {
namespace {

TEST(Fp8FormatTest, BytesMeanWhatTheyDoToATensorCore) {
  EXPECT_EQ(E4M3::Decode(0x7e), kLargestE4M3);
  EXPECT_EQ(E4M3::Decode(0x38), 1);
  EXPECT_EQ(E4M3::Decode(0x81), -E4M3::kSubnormalStep);
  // e5m2 is the upper half of fp16.
  for (uint32_t byte = 0; byte < 256; ++byte) {
    if ((byte & 0x7f) >= 0x7c) continue;
    EXPECT_EQ(E5M2::Decode(byte), FromF16(byte << 8)) << byte;
  }
}

// The same in each of a word's places, whatever its neighbours are.
template <class Format>
uint32_t ByteOf(float value, uint32_t dither) {
  const uint32_t byte = Format::Encode(value, 0, 0, 0, dither) & 0xff;
  EXPECT_EQ(Format::Encode(value, value, value, value, dither * 0x01010101), byte * 0x01010101);
  return byte;
}

template <class Format>
void ExpectUnbiased(uint32_t largest) {
  for (uint32_t byte = 0; byte < largest; ++byte) {
    for (const float part : {0.0f, 0.25f, 0.875f}) {
      const float value = -std::lerp(Format::Decode(byte), Format::Decode(byte + 1), part);
      double sum = 0;
      for (uint32_t dither = 0; dither < 256; ++dither) {
        const uint32_t rounded = ByteOf<Format>(value, dither);
        ASSERT_TRUE(rounded == (0x80 | byte) || rounded == (0x80 | (byte + 1))) << value;
        sum += Format::Decode(rounded);
      }
      ASSERT_EQ(sum / 256, value);
    }
  }
  EXPECT_EQ(ByteOf<Format>(Format::Decode(largest), 255), largest);
}

TEST(Fp8FormatTest, RoundsToANeighbourWithoutBiasDownToTheSubnormals) {
  ExpectUnbiased<E4M3>(0x7e);
  ExpectUnbiased<E5M2>(0x78);
}

class Fp8KernelTest : public DeviceTest {
 protected:
  // Small whole numbers, so that every sum is exact.
  static float ValueAt(int64_t row, int64_t col) { return DitherAt(7, row, col) % 5 - 2.0f; }

  template <class Format>
  Fp8Scratch Filled(int64_t rows, int64_t cols) {
    Fp8Scratch out(*backend_, rows, cols);
    std::vector<uint8_t> bytes(rows * out.stride);
    for (int64_t i = 0; i < rows * cols; ++i) {
      bytes[i / cols * out.stride + i % cols] = ByteOf<Format>(ValueAt(i / cols, i % cols), 0);
    }
    backend_->Upload(out.data, bytes.data(), std::ssize(bytes));
    return out;
  }

  std::vector<uint8_t> BytesOf(const Fp8Matrix& matrix) {
    std::vector<uint8_t> bytes(matrix.rows * matrix.stride);
    backend_->Download(bytes.data(), matrix.data, std::ssize(bytes));
    return bytes;
  }
};
LOSSD_ON_EACH_DEVICE(Fp8KernelTest);

TEST_P(Fp8KernelTest, TransposesRaggedMatricesAndPadsThemWithZeros) {
  for (const auto& [rows, cols] : {std::pair{1, 1}, {16, 16}, {131, 70}, {5, 300}}) {
    const Fp8Scratch out = Filled<E5M2>(cols, RoundUp(rows, kFp8Alignment));
    backend_->Run(TransposeBytes{Filled<E5M2>(rows, cols), out.Cols(0, rows)});
    const std::vector<uint8_t> bytes = BytesOf(out);
    for (int64_t i = 0; i < cols * out.cols; ++i) {
      const auto [col, row] = std::pair(i / out.cols, i % out.cols);
      ASSERT_EQ(E5M2::Decode(bytes[col * out.stride + row]), row < rows ? ValueAt(row, col) : 0);
    }
  }
}

TEST_P(Fp8KernelTest, QuantisesEachFeatureWithinAStepWhateverItsScale) {
  constexpr int kRows = 150;
  constexpr int kCols = 21;
  Tensor values = Random(DType::kF32, {kRows, kCols}, 1);
  auto* data = static_cast<float*>(values.data);
  for (int i = 0; i < kRows * kCols; ++i) data[i] = std::ldexp(data[i], 3 * (i % kCols) - 30);
  const Tensor on_device = Put(values);
  const Term rows{MatrixOf(on_device)};
  const OperandScales scales = OperandScales::OfHidden(*backend_, rows, kRows);
  const Fp8Scratch out = scales.QuantiseHidden(*backend_, rows, 0);
  const std::vector<uint8_t> bytes = BytesOf(out);
  std::vector<float> scale(out.rows);
  backend_->Download(scale.data(), scales.features().scales.data, kCols * sizeof(float));
  for (int64_t i = 0; i < out.rows * out.depth(); ++i) {
    const auto [col, row] = std::pair(i / out.depth(), i % out.depth());
    const float got = E4M3::Decode(bytes[col * out.stride + row]);
    const float want = row < kRows && col < kCols ? data[row * kCols + col] / scale[col] : 0;
    ASSERT_NEAR(got, want, want != 0 ? std::fabs(want) / 8 + E4M3::kSubnormalStep : 0);
  }
}

// Shares are powers of two, so that each has its own byte and every sum is exact.
TEST_P(Fp8KernelTest, SplitsRaggedTilesIntoPicksAndBothLayouts) {
  const auto share_at = [](int64_t row, int64_t col) {
    const uint64_t hash = DitherAt(3, row, col);
    return hash % 1999 == 0 ? -2.0f : std::ldexp(hash % 2 == 0 ? 1.0f : -1.0f, -1 - hash / 2 % 4);
  };
  constexpr int kSlots = 32;
  for (const auto& [dtype, rows, cols] : {std::tuple{DType::kBF16, 1, 1},
                                          {DType::kF16, 131, 1029},
                                          {DType::kF32, 17, 200},
                                          {DType::kBF16, 40, 8323}}) {
    // The padding is NaN, as are both outputs.
    const Scratch tile(*backend_, dtype, rows + 1, cols);
    std::vector<uint8_t> host(std::max<int64_t>(tile.bytes(), 256 * tile.stride), 0xff);
    const Scratch noise(*backend_, DType::kBF16, 1, cols);
    const Fp8Scratch tail(*backend_, rows, cols);
    const Fp8Scratch transposed(*backend_, cols, rows);
    backend_->Upload(tail.data, host.data(), rows * tail.stride);
    backend_->Upload(transposed.data, host.data(), cols * transposed.stride);
    const auto fill = [&](const Scratch& matrix, auto value_at) {
      std::ranges::fill(host, 0xff);
      const Matrix values{host.data(), matrix.dtype, matrix.rows, cols, matrix.stride};
      for (int i = 0; i < matrix.rows * cols; ++i)
        values[i / cols].Set(i % cols, value_at(i / cols, i % cols));
      backend_->Upload(matrix.data, host.data(), matrix.bytes());
    };
    fill(tile, share_at);
    fill(noise, [](int64_t /*row*/, int64_t col) { return col % 3; });
    const DeviceArray<Pick> picks(*backend_, rows * kSlots);
    std::vector<int32_t> counts(rows);
    std::vector<RowTally> tallies(rows);
    const DeviceArray device_counts(*backend_, counts);
    const DeviceArray device_tallies(*backend_, tallies);
    backend_->Run(SplitTail{tile.Rows(0, rows), nullptr, 1 / kHeadroom, 16, 5, 7, noise, tail,
                            transposed, kSlots, picks.data(), device_counts.data(),
                            device_tallies.data()});

    device_counts.Download(*backend_, counts);
    device_tallies.Download(*backend_, tallies);
    const std::vector<uint8_t> by_row = BytesOf(tail);
    const std::vector<uint8_t> by_token = BytesOf(transposed);
    for (int row = 0; row < transposed.depth(); ++row) {
      TailSums sums;
      std::set<int> picked;
      for (int col = 0; col < tail.depth(); ++col) {
        const float share = row < rows && col < cols ? share_at(row, col) : 0;
        const float want = share == -2 ? 0 : share * kTailScale;
        if (share == -2) picked.insert(16 + col);
        sums.Merge({want, want * want, want * want * (col % 3)});
        ASSERT_EQ(row < rows ? E5M2::Decode(by_row[row * tail.stride + col]) : 0, want);
        ASSERT_EQ(col < cols ? E5M2::Decode(by_token[col * transposed.stride + row]) : 0, want);
      }
      if (row >= rows) continue;
      const auto& [got, pick_squares] = tallies[row];
      ASSERT_EQ(std::tie(got.shares, got.squares, got.noise),
                std::tie(sums.shares, sums.squares, sums.noise));
      ASSERT_EQ(pick_squares, 4 * picked.size());
      std::vector<Pick> own(counts[row]);
      backend_->Download(own.data(), picks.from(row * kSlots), counts[row] * sizeof(Pick));
      for (const Pick& pick : own) ASSERT_TRUE(pick.share == -2 && picked.erase(pick.column) == 1);
      ASSERT_TRUE(picked.empty());
    }
  }
}

// Each size in turn is past the CPU's panel.
TEST_P(Fp8KernelTest, MultipliesRaggedMatricesAndAccumulates) {
  if (!backend_->MultipliesFp8()) GTEST_SKIP() << "needs a GPU with FP8";
  for (const DType dtype : {DType::kF32, DType::kF16}) {
    for (const auto [m, n, k] : {std::array{2100, 3, 5}, {3, 2100, 37}, {1, 20, 2100}}) {
      const Fp8Scratch tail = Filled<E5M2>(m, k);
      const Fp8Scratch operand = Filled<E4M3>(RoundUp(n, kFp8Alignment), k);
      const Scratch out(*backend_, dtype, m, n);
      for (const bool accumulate : {false, true})
        backend_->RunFp8Gemm({tail, operand, out, 0.25f, accumulate});
      std::vector<char> bytes(out.bytes());
      backend_->Download(bytes.data(), out.data, out.bytes());
      const Matrix got{bytes.data(), dtype, m, n, out.stride};
      for (int i = 0; i < m * n; ++i) {
        float want = 0;
        for (int at = 0; at < k; ++at) want += ValueAt(i / n, at) * ValueAt(i % n, at) / 2;
        ASSERT_EQ(got[i / n].Get(i % n), RoundTo(dtype, want)) << m << ' ' << n << ' ' << k;
      }
    }
  }
}

}  // namespace
}  // namespace lossd
