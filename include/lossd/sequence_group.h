// GRPO and the preference losses on sequences that are split over ranks. See docs/shards.md.
//
//   SequenceGroup group(engine, rank, all_gather);
//   Result result = group.Forward(calls::Grpo(options, {own_rows, weight}, {...}), context);
#pragma once

#include "lossd/error.h"
#include "lossd/executor.h"

namespace lossd {

// Each rank calls Forward with any part of each sequence, perhaps none. All get the outputs of the
// whole sequences, and a step whose Backward gives the gradients through the rank's own rows. If
// Forward throws on one rank, it throws on all. Backward involves no other rank.
class SequenceGroup : public Executor {
 public:
  // Returns every rank's bytes, in rank order, as MPI_Allgatherv does. Each Forward calls it once,
  // on its own thread, with a few numbers a token. Any deadline is this function's to keep.
  using AllGather = std::function<std::vector<std::string>(const std::string& bytes)>;

  // `executor` scores this rank's rows, and must outlive this object. The ranks may mix engines and
  // clients, of one server or several.
  SequenceGroup(Executor& executor, int rank, AllGather all_gather);

  // The outputs are on the host.
  Result Forward(const Request& request, const Context& context) override;

  // Takes the place of Forward on a rank that has no request to make. The others throw `error`.
  static void Abort(const AllGather& all_gather, const Error& error);

 private:
  Executor& executor_;
  int rank_;
  AllGather all_gather_;
};

}  // namespace lossd
