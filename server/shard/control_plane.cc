#include "server/shard/control_plane.h"

#include "lossd/error.h"

namespace lossd::shard {

void ControlPlane::RunOrAbort(int rank, const std::function<void()>& call) {
  try {
    if (!watchdog_.failure()) return call();
  } catch (const std::exception& error) {
    // Give the watchdog a moment: it may find that another rank is at fault, or that the leader is
    // shutting the group down.
    for (const auto until = SecondsFromNow(0.5); !watchdog_.failure() && Clock::now() < until;) {
      std::this_thread::sleep_until(SecondsFromNow(0.005));
    }
    watchdog_.Abort(rank, error.what());
  }
  throw PropagatedAs<Error>(Code::kUnavailable, watchdog_.failure().value_or(""));
}

void ControlPlane::SendCommand(int rank, const control::Command& command) {
  RunOrAbort(rank, [&] { peers_[rank - 1].control.Send(command); });
}

bool ControlPlane::ReceiveCommand(control::Command& command, Clock::time_point deadline) {
  const Link& link = peers_.front().control;
  if (!link.Ready(deadline)) return false;
  RunOrAbort(0, [&] { link.Receive(command, Clock::time_point::max()); });
  return true;
}

}  // namespace lossd::shard
