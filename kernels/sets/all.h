// Every SetKernel, for the backends that compile them.
#pragma once

#include "kernels/sets/members.h"
#include "kernels/sets/softmax.h"
#include "kernels/sets/top.h"
