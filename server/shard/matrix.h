// The leader's handle on a matrix that is spread over the group.
#pragma once

#include "kernels/spread.h"
#include "server/shard/orders.h"

namespace lossd::shard {

// Makes a matrix of which `make` gives this rank's slice, and `order` the others'.
Tensor MakeSpread(Orders& orders, talk::Order order, const std::function<Tensor()>& make);

// The number by which the other ranks know it.
uint64_t IdOf(const Tensor& matrix);

}  // namespace lossd::shard
