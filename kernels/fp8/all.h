// Every Fp8Kernel, for the backends that compile them. Each is a struct of arguments. All but
// SplitTail are written once:
//
//   int64_t items() const;
//   template <class Team> void Run(int64_t item) const;
//
// Items are independent, and one thread runs each. Of Team it uses only Load and Store. If it has
// `bool usual() const`, a GPU compiles that case apart, with Team::kWholePacks.
#pragma once

#include "kernels/fp8/operand.h"
#include "kernels/fp8/tail.h"
#include "kernels/fp8/transpose.h"
