// Runs a row kernel, unchanged, on one rank's share of each row.
//
// The kernel is launched once for each of its reductions, and once more. A launch takes the
// reductions that are known from what all ranks found, computes this rank's part of the next one,
// and from there on neither walks the row nor writes. The last launch knows them all.
#pragma once

#include "kernels/rows/team.h"

namespace lossd {

inline constexpr int kMostReductions = 2;

// Room for the state of any reduction.
struct alignas(16) Slot {
  char bytes[32];
};

struct Stage {
  int ranks = 1;
  int64_t rows = 0;
  int known = 0;
  const Slot* gathered[kMostReductions] = {};  // each [ranks, rows]
  Slot* own = nullptr;                         // [rows], out
};

template <class Team>
class StagedTeam {
 public:
  static constexpr bool kWholePacks = Team::kWholePacks;

  LOSSD_HD StagedTeam(Team& team, const Stage& stage, int64_t row)
      : team_(team), stage_(stage), row_(row) {}

  LOSSD_HD bool leader() const { return !stopped() && team_.leader(); }
  LOSSD_HD Pack Load(const Row& row, int first) const { return team_.Load(row, first); }
  LOSSD_HD void Store(const Row& row, int first, const Pack& pack) const {
    team_.Store(row, first, pack);
  }

  template <class Function>
  LOSSD_HD void Visit(int width, const Row& a, const Row& b, Function function) {
    if (!stopped()) team_.Visit(width, a, b, function);
  }

  template <class State, class Function>
  LOSSD_HD State Reduce(int width, const Row& a, const Row& b, Function function) {
    static_assert(sizeof(State) <= sizeof(Slot));
    const int index = reductions_++;
    State all;
    if (index < stage_.known) {
      for (int rank = 0; rank < stage_.ranks; ++rank) {
        State part;
        memcpy(static_cast<void*>(&part), stage_.gathered[index] + rank * stage_.rows + row_,
               sizeof part);
        all.Merge(part);
      }
    } else if (index == stage_.known) {
      const State own = team_.template Reduce<State>(width, a, b, function);
      if (team_.leader()) memcpy(stage_.own + row_, &own, sizeof own);
    }
    return all;
  }

 private:
  LOSSD_HD bool stopped() const { return reductions_ > stage_.known; }

  Team& team_;
  const Stage& stage_;
  int64_t row_;
  int reductions_ = 0;
};

// `Kernel` says how many `reductions()` it makes, and writes nothing before the last.
template <class Kernel>
struct Staged {
  Kernel kernel;
  Stage stage;

  int64_t rows() const { return stage.rows; }
  int64_t width() const { return kernel.width(); }

  bool usual() const requires requires(const Kernel& inner) { inner.usual(); }
  { return kernel.usual(); }
  LOSSD_HD Staged AsUsual() const { return {kernel.AsUsual(), stage}; }

  template <class Team>
  LOSSD_HD void operator()(Team& team, int64_t row) const {
    StagedTeam<Team> staged(team, stage, row);
    kernel(staged, row);
  }
};

}  // namespace lossd
