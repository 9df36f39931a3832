// Every RowKernel, for the backends that compile them.
#pragma once

#include "kernels/fp8/operand.h"
#include "kernels/fp8/tail.h"
#include "kernels/rows/combine.h"
#include "kernels/rows/distil.h"
#include "kernels/rows/gradient.h"
#include "kernels/rows/pairwise.h"
#include "kernels/rows/refine.h"
#include "kernels/rows/score.h"
#include "kernels/rows/soft_labels.h"
#include "kernels/rows/split.h"
#include "kernels/rows/staged.h"
#include "kernels/rows/variation.h"
