// An fp32 GEMM on tensor cores, which multiply bf16 some fifteen times as fast.
//
// With a = a0 + a1 + a2 and b likewise, where each bf16 term holds 8 more bits, a * b is the sum of
// ai * bj. Those with i + j < 3 give all of fp32's 24 bits in six GEMMs, and those with i + j < 2
// give 16 bits in three. An operand that holds only bf16 values has just its first term.
#pragma once

#include "kernels/backend.h"

namespace lossd {

struct Split {
  int terms;  // 2 or 3: the bound on i + j
  bool a_is_bf16;
  bool b_is_bf16;
  int64_t scratch_bytes;  // for the operands' terms, which are made a panel at a time
};

// All three matrices are fp32.
void RunSplitGemm(Backend& backend, const Gemm& gemm, const Split& split);

// Whether every number of an fp32 matrix is a bf16 value. Waits.
bool HoldsBf16(Backend& backend, const Matrix& matrix);

}  // namespace lossd
