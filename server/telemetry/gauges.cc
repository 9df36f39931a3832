#include "server/telemetry/gauges.h"

#include <fmt/format.h>

namespace lossd {

void CollectStatus(const v1::StatusResponse& status, Families& out) {
  out.Gauge("lossd_build_info", "Always 1. The labels say what is running.", 1,
            {{"version", status.version()},
             {"device", status.device()},
             {"device_model", status.device_model()},
             {"kernels", fmt::format("{}", fmt::join(status.kernels(), ","))}});
  out.Gauge("lossd_uptime_seconds", "Time since the server started.", status.uptime_seconds());
  out.Gauge("lossd_leases", "Connected clients.", status.leases());
  out.Gauge("lossd_open_steps", "Steps that wait for their Backward.", status.steps());
  out.Gauge("lossd_workspace_limit_bytes", "The most scratch memory.", status.workspace_bytes());
  out.Gauge("lossd_workspace_kept_bytes", "Workspace that open steps hold.", status.kept_bytes());
  out.Gauge("lossd_heads", "Heads held, named or cached.", status.heads_size());
}

}  // namespace lossd
