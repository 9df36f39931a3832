// Products through cuBLASLt, which is loaded on first use: a client of a server never needs it.

#include <cublasLt.h>
#include <dlfcn.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <optional>

#include "base/mutex.h"
#include "kernels/cuda/backend.h"
#include "kernels/fp8/format.h"

namespace lossd::cuda {
namespace {

constexpr size_t kScratchBytes = 32 << 20;  // NVIDIA's advice for Hopper

void* LoadLibrary() {
  namespace fs = std::filesystem;
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&LoadLibrary), &self);
  const char* home = std::getenv("CUDA_HOME");
  // One that is loaded or on the loader's path, the one pip put beside this package, the toolkit's.
  for (const fs::path& folder :
       {fs::path(), fs::path(self.dli_fname).parent_path() / "../nvidia/cu13/lib",
        fs::path(home != nullptr ? home : "/usr/local/cuda") / "lib64"}) {
    if (void* library = dlopen((folder / "libcublasLt.so.13").c_str(), RTLD_NOW)) return library;
  }
  throw Error(Code::kFailedPrecondition,
              "cannot load libcublasLt.so.13: run `pip install 'nvidia-cublas>=13,<14'` or set "
              "CUDA_HOME to a CUDA 13 toolkit");
}

void* Symbol(const char* name) {
  static void* const library = LoadLibrary();
  void* symbol = dlsym(library, name);
  if (symbol == nullptr) throw Error(Code::kInternal, std::string("cuBLASLt lacks ") + name);
  return symbol;
}

void CheckBlas(cublasStatus_t status, const char* what) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw Error(status == CUBLAS_STATUS_ALLOC_FAILED ? Code::kResourceExhausted : Code::kInternal,
              std::string(what) + " failed with status " + std::to_string(status));
}

#define LOSSD_BLAS(function, ...)                                                        \
  do {                                                                                   \
    static const auto call = reinterpret_cast<decltype(&(function))>(Symbol(#function)); \
    CheckBlas(call(__VA_ARGS__), #function);                                             \
  } while (false)

cublasLtHandle_t HandleFor(const Gpu& gpu) {
  static Mutex mutex;
  static std::map<int, cublasLtHandle_t> handles ABSL_GUARDED_BY(mutex);
  const MutexLock lock(mutex);
  cublasLtHandle_t& handle = handles[gpu.index];
  if (handle == nullptr) LOSSD_BLAS(cublasLtCreate, &handle);
  return handle;
}

// cuBLAS is column-major, so it sees each of our matrices transposed.
cublasLtMatrixLayoutOpaque_t LayoutOf(const Matrix& matrix) {
  const cudaDataType type = matrix.dtype == DType::kF32    ? CUDA_R_32F
                            : matrix.dtype == DType::kBF16 ? CUDA_R_16BF
                                                           : CUDA_R_16F;
  cublasLtMatrixLayoutOpaque_t layout{};
  LOSSD_BLAS(cublasLtMatrixLayoutInit_internal, &layout, sizeof layout, type, matrix.cols,
             matrix.rows, matrix.stride);
  return layout;
}

// Capped at the 16 bytes that the kernels care about, so that the choice of kernel, and with it
// the bits, does not depend on where an allocator happened to put a matrix.
uint32_t AlignmentOf(const Matrix& matrix) {
  const uint64_t bits =
      reinterpret_cast<uintptr_t>(matrix.data) | (matrix.stride * SizeOf(matrix.dtype)) | 16;
  return bits & -bits;
}

cublasLtMatmulPreferenceOpaque_t PreferenceFor(const Gemm& gemm) {
  cublasLtMatmulPreferenceOpaque_t preference{};
  LOSSD_BLAS(cublasLtMatmulPreferenceInit_internal, &preference, sizeof preference);
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    LOSSD_BLAS(cublasLtMatmulPreferenceSetAttribute, &preference, attribute, &value, sizeof value);
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{kScratchBytes});
  // A split sum must keep its parts in fp32 and add them in a fixed order.
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, AlignmentOf(gemm.b));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, AlignmentOf(gemm.a));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, AlignmentOf(gemm.out));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, AlignmentOf(gemm.out));
  return preference;
}

struct Layouts {
  cublasLtMatrixLayoutOpaque_t a;
  cublasLtMatrixLayoutOpaque_t b;
  cublasLtMatrixLayoutOpaque_t out;

  explicit Layouts(const Gemm& p) : a(LayoutOf(p.a)), b(LayoutOf(p.b)), out(LayoutOf(p.out)) {}
};

// cuBLASLt takes milliseconds to choose for a shape that it has not seen, and a trainer's number of
// tokens, a.rows, is new at every step. So it is asked about a rounder number.
Gemm Rounded(Gemm gemm) {
  if (gemm.a.rows <= 256 || (gemm.transpose_a && gemm.transpose_b)) return gemm;
  if (gemm.transpose_a) {
    gemm.a.rows = gemm.b.rows = std::bit_ceil<uint64_t>(gemm.a.rows);
  } else if (gemm.a.rows % 128 != 0) {  // Whole tiles may have been counted to fill the GPU.
    gemm.a.rows = gemm.out.rows = RoundUp(gemm.a.rows, 256);
  }
  return gemm;
}

std::optional<cublasLtMatmulHeuristicResult_t> Choose(cublasLtHandle_t handle,
                                                      cublasLtMatmulDesc_t operation,
                                                      const Gemm& gemm) {
  auto preference = PreferenceFor(gemm);
  auto [a, b, out] = Layouts(gemm);
  cublasLtMatmulHeuristicResult_t choice{};
  int found = 0;
  LOSSD_BLAS(cublasLtMatmulAlgoGetHeuristic, handle, operation, &b, &a, &out, &out, &preference, 1,
             &choice, &found);
  return found > 0 ? std::optional(choice) : std::nullopt;
}

cublasLtMatrixLayoutOpaque_t LayoutOf(const Fp8Matrix& matrix, cudaDataType type) {
  cublasLtMatrixLayoutOpaque_t layout{};
  LOSSD_BLAS(cublasLtMatrixLayoutInit_internal, &layout, sizeof layout, type, matrix.depth(),
             matrix.rows, matrix.stride);
  return layout;
}

struct Fp8Layouts {
  cublasLtMatrixLayoutOpaque_t tail;
  cublasLtMatrixLayoutOpaque_t operand;
  cublasLtMatrixLayoutOpaque_t out;

  explicit Fp8Layouts(const Fp8Gemm& p)
      : tail(LayoutOf(p.tail, CUDA_R_8F_E5M2)),
        operand(LayoutOf(p.operand, CUDA_R_8F_E4M3)),
        out(LayoutOf(p.out.Cols(0, p.operand.rows))) {}
};

// As above. The number of tokens is the tail's height in one GEMM, and its depth in the other.
Fp8Gemm Rounded(Fp8Gemm gemm) {
  if (gemm.tail.rows > 256) gemm.tail.rows = gemm.out.rows = RoundUp(gemm.tail.rows, 256);
  for (Fp8Matrix* matrix : {&gemm.tail, &gemm.operand}) {
    matrix->cols = matrix->stride = std::bit_ceil<uint64_t>(matrix->depth());
  }
  return gemm;
}

}  // namespace

void CudaBackend::RunGemm(const Gemm& gemm) { RunGemm(gemm, 0); }

void CudaBackend::RunGemm(const Gemm& gemm, int32_t sms) {
  // out^T = op(b)^T * op(a)^T. CUBLAS_COMPUTE_32F never rounds fp32 operands to TF32.
  cublasLtMatmulDescOpaque_t operation{};
  LOSSD_BLAS(cublasLtMatmulDescInit_internal, &operation, sizeof operation, CUBLAS_COMPUTE_32F,
             CUDA_R_32F);
  const auto transpose = [&](cublasLtMatmulDescAttributes_t which, bool on) {
    const cublasOperation_t value = on ? CUBLAS_OP_T : CUBLAS_OP_N;
    LOSSD_BLAS(cublasLtMatmulDescSetAttribute, &operation, which, &value, sizeof value);
  };
  transpose(CUBLASLT_MATMUL_DESC_TRANSA, gemm.transpose_b);
  transpose(CUBLASLT_MATMUL_DESC_TRANSB, gemm.transpose_a);
  LOSSD_BLAS(cublasLtMatmulDescSetAttribute, &operation, CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, &sms,
             sizeof sms);
  auto [a, b, out] = Layouts(gemm);
  cublasLtHandle_t handle = HandleFor(gpu_);
  static const auto multiply =
      reinterpret_cast<decltype(&cublasLtMatmul)>(Symbol("cublasLtMatmul"));
  const float beta = gemm.accumulate ? 1 : 0;
  cublasStatus_t status = CUBLAS_STATUS_NOT_SUPPORTED;
  for (const Gemm& asked : {Rounded(gemm), gemm}) {
    const auto choice = Choose(handle, &operation, asked);
    if (!choice) continue;
    if (!blas_scratch_ && choice->workspaceSize > 0) blas_scratch_ = Allocate(kScratchBytes);
    status = multiply(handle, &operation, &gemm.scale, gemm.b.data, &b, gemm.a.data, &a, &beta,
                      gemm.out.data, &out, gemm.out.data, &out, &choice->algo,
                      blas_scratch_ ? blas_scratch_->data() : nullptr,
                      blas_scratch_ ? kScratchBytes : 0, stream_);
    if (status != CUBLAS_STATUS_NOT_SUPPORTED && status != CUBLAS_STATUS_INVALID_VALUE) break;
  }
  CheckBlas(status, "cublasLtMatmul");
}

// Fast accumulation stays off: it saves little, and costs peaked rows about 1e-3.
void CudaBackend::RunFp8Gemm(const Fp8Gemm& gemm) {
  // out^T = operand * tail^T, the one arrangement that FP8 kernels take.
  cublasLtMatmulDescOpaque_t operation{};
  LOSSD_BLAS(cublasLtMatmulDescInit_internal, &operation, sizeof operation, CUBLAS_COMPUTE_32F,
             CUDA_R_32F);
  const cublasOperation_t transposed = CUBLAS_OP_T;
  LOSSD_BLAS(cublasLtMatmulDescSetAttribute, &operation, CUBLASLT_MATMUL_DESC_TRANSA, &transposed,
             sizeof transposed);
  // Absent operands count as aligned to 16 bytes, which these are.
  auto preference = PreferenceFor({{}, false, {}, true, gemm.out});
  cublasLtHandle_t handle = HandleFor(gpu_);
  static const auto choose = reinterpret_cast<decltype(&cublasLtMatmulAlgoGetHeuristic)>(
      Symbol("cublasLtMatmulAlgoGetHeuristic"));
  static const auto multiply =
      reinterpret_cast<decltype(&cublasLtMatmul)>(Symbol("cublasLtMatmul"));
  if (!blas_scratch_) blas_scratch_ = Allocate(kScratchBytes);
  const float beta = gemm.accumulate ? 1 : 0;
  Fp8Layouts real(gemm);
  cublasStatus_t status = CUBLAS_STATUS_NOT_SUPPORTED;
  for (Fp8Layouts asked : {Fp8Layouts(Rounded(gemm)), real}) {
    cublasLtMatmulHeuristicResult_t choice{};
    int found = 0;
    choose(handle, &operation, &asked.operand, &asked.tail, &asked.out, &asked.out, &preference, 1,
           &choice, &found);
    if (found == 0) continue;
    status = multiply(handle, &operation, &gemm.scale, gemm.operand.data, &real.operand,
                      gemm.tail.data, &real.tail, &beta, gemm.out.data, &real.out, gemm.out.data,
                      &real.out, &choice.algo, blas_scratch_->data(), kScratchBytes, stream_);
    if (status != CUBLAS_STATUS_NOT_SUPPORTED && status != CUBLAS_STATUS_INVALID_VALUE) break;
  }
  CheckBlas(status, "cublasLtMatmul in FP8");
}

}  // namespace lossd::cuda
