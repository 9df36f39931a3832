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
  out.Gauge("lossd_accumulators", "Open sums of weight gradients.", status.accumulators());
  out.Gauge("lossd_queue_depth", "Calls that wait for the device.", status.queued());
  out.Gauge("lossd_memory_used_bytes", "The GPU's used memory, or on a CPU the server's own.",
            status.memory_used_bytes());
  out.Gauge("lossd_memory_limit_bytes", "The GPU's or the host's memory.",
            status.memory_total_bytes());
  out.Gauge("lossd_shared_memory_bytes", "Regions shared with clients.", status.shared_bytes());
  out.Gauge("lossd_head_cache_bytes", "Weights that are cached by hash.", status.cache_bytes());
  out.Counter("lossd_head_cache_hits_total", "Weights found in the cache.", status.cache_hits());
  out.Counter("lossd_head_cache_misses_total", "Weights that had to be sent.",
              status.cache_misses());
  out.Counter("lossd_head_cache_evictions_total", "Weights dropped to make room.",
              status.cache_evictions());
  for (const v1::StatusResponse::Collective& each : status.collectives()) {
    out.Counter("lossd_collective_bytes_total",
                "Tensors that rank 0 has exchanged with the others.", each.bytes(),
                {{"collective", each.name()}});
  }
  for (int rank = 0; rank < status.ranks_size(); ++rank) {
    out.Gauge("lossd_rank_up", "1 while a device works.", status.ranks(rank).healthy() ? 1 : 0,
              {{"rank", std::to_string(rank)}, {"device", status.ranks(rank).device()}});
  }
}

}  // namespace lossd
