// The contract between a row kernel and the threads that run it.
//
// A row kernel is a struct of arguments, written once for every backend:
//
//   int64_t rows() const;
//   int64_t width() const;          columns to walk
//   int64_t reread_bytes() const;   optional: how much of a row it reads more than once
//   template <class Team> void operator()(Team& team, int64_t row) const;
//
// Each backend supplies a Team, the threads that share one row:
//
//   team.Visit(width, a, b, f)          calls f(first, Pack& of a, Pack& of b) for every pack
//   team.Reduce<S>(width, a, b, f)      calls f(S&, first, Pack&, Pack&) likewise, and gives all
//                                       threads the S::Merge of their states, in a fixed order
//   team.Load(row, first), team.Store(row, first, pack)
//   team.leader()                       true in one thread
//   Team::kWholePacks                   true if no row ends inside a pack
//
// A kernel whose speed is bound by instructions may also name its usual case, which a GPU compiles
// apart with the options folded away:
//
//   bool usual() const;                 includes that all its matrices are in whole, aligned packs
//   Kernel AsUsual() const;             the same arguments, with what usual() tested as constants
//
// A pack goes to the same thread in every pass, so a kernel may overwrite its input.
#pragma once

#include "kernels/matrix.h"
#include "kernels/softmax.h"

namespace lossd {

// Replaces the columns of a pack that lie at or past `cols`.
template <class Team>
LOSSD_HD void FillTail(Pack& pack, int first, int cols, float value) {
  if (!Team::kWholePacks && first + kPack > cols) {
    LOSSD_UNROLL
    for (int i = 0; i < kPack; ++i) pack[i] = first + i < cols ? pack[i] : value;
  }
}

// If the pack holds `column`, puts `value` there and returns what it held. Otherwise returns 0.
LOSSD_HD float Exchange(Pack& pack, int first, int column, float value) {
  float old = 0;
  if (static_cast<unsigned>(column - first) < kPack) {
    // Constant indices keep the pack in registers.
    LOSSD_UNROLL
    for (int i = 0; i < kPack; ++i) {
      old = first + i == column ? pack[i] : old;
      pack[i] = first + i == column ? value : pack[i];
    }
  }
  return old;
}

// For a pack of a row that has `cols` columns and goes on in `more`.
LOSSD_HD void Extend(Pack& pack, int first, int cols, const Row& more) {
  if (more.data == nullptr || first + kPack <= cols) return;
  LOSSD_UNROLL
  for (int i = 0; i < kPack; ++i) pack[i] = first + i < cols ? pack[i] : more.Get(first + i - cols);
}

LOSSD_HD void RoundPack(DType dtype, Pack& pack) {
  if (dtype == DType::kF32) return;
  LOSSD_UNROLL
  for (int i = 0; i < kPack; ++i) pack[i] = RoundTo(dtype, pack[i]);
}

LOSSD_HD float MaxOf(const Pack& pack) {
  float max = pack[0];
  LOSSD_UNROLL
  for (int i = 1; i < kPack; ++i) max = fmaxf(max, pack[i]);
  return max;
}

// Absent class weights are ones.
template <class Team>
LOSSD_HD Pack LoadClassWeights(Team& team, const Row& weights, int first) {
  return weights.data != nullptr ? team.Load(weights, first) : Pack{{1, 1, 1, 1, 1, 1, 1, 1}};
}

}  // namespace lossd
