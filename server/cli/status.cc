#include "server/cli/status.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <thread>
#include <utility>

#include "base/fail.h"
#include "base/size.h"
#include "engine/losses/bad_step.h"
#include "lossd/tensor.h"
#include "server/telemetry/logging.h"

namespace lossd {
namespace {

using Status = v1::StatusResponse;

template <class Value>
std::string Line(const char* label, const Value& value) {
  return Printable(fmt::format("{:<11}{}", label, value)) + "\n";
}

std::string HeadLines(const Status& status) {
  std::string text = Line("heads", status.heads_size());
  for (const v1::Head& head : status.heads()) {
    const Tensor weight{static_cast<DType>(head.dtype()),
                        {head.shape().begin(), head.shape().end()}};
    std::string line = fmt::format(
        "  {}  version {}  {} {}  {}", head.has_name() ? head.name() : head.id(), head.version(),
        NameOf(weight.dtype), Describe(weight.shape), FormatSize(weight.bytes()));
    if (head.has_bias()) line += "  bias";
    if (head.logit_scale() != 1) line += fmt::format("  scale {:g}", head.logit_scale());
    if (head.softcap() != 0) line += fmt::format("  softcap {:g}", head.softcap());
    if (!head.source().empty()) line += "  from " + head.source();
    text += Printable(line) + "\n";
  }
  return text;
}

using Table = std::vector<std::vector<std::string>>;

// The first column is aligned left, and the others right. One with no value at all is left out.
std::string Aligned(const Table& table) {
  std::vector<std::string> lines(table.size());
  for (size_t column = 0; column < table[0].size(); ++column) {
    const auto is_empty = [&](const auto& row) { return row[column].empty(); };
    if (std::all_of(table.begin() + 1, table.end(), is_empty)) continue;
    size_t width = 0;
    for (const auto& row : table) width = std::max(width, row[column].size());
    for (size_t row = 0; row < table.size(); ++row) {
      lines[row] += Printable(fmt::format(fmt::runtime(column == 0 ? "  {:<{}}" : "  {:>{}}"),
                                          is_empty(table[row]) ? "-" : table[row][column], width));
    }
  }
  return fmt::format("{}\n", fmt::join(lines, "\n"));
}

std::string TokenRate(const v1::RunSummary& run, const Status& status, const Status* before) {
  if (before == nullptr) return "";
  const auto earlier = std::ranges::find(before->runs(), run.name(), &v1::RunSummary::name);
  // A run may have expired and begun again.
  const bool goes_on = earlier != before->runs().end() && earlier->tokens() <= run.tokens();
  return fmt::format("{:.0f}", (run.tokens() - (goes_on ? earlier->tokens() : 0)) /
                                   (status.uptime_seconds() - before->uptime_seconds()));
}

std::string RunLines(const Status& status, const Status* before) {
  const auto number = [](bool has, double value) {
    return has ? fmt::format("{:.4g}", value) : "";
  };
  const auto share = [](bool has, double value) {
    return has ? fmt::format("{:.2f}%", 100 * value) : "";
  };
  Table table = {{"name", "steps", "tokens/s", "loss", "kl", "entropy", "clipped", "margin",
                  "accuracy", "mismatch", "non-finite", "outliers", "idle"}};
  for (const v1::RunSummary& run : status.runs()) {
    const v1::Means& last = run.latest();
    table.push_back({run.name(), std::to_string(run.steps()), TokenRate(run, status, before),
                     number(last.has_loss(), last.loss()), number(last.has_kl(), last.kl()),
                     number(last.has_entropy(), last.entropy()),
                     share(last.has_clip_ratio(), last.clip_ratio()),
                     number(last.has_margin(), last.margin()),
                     share(last.has_accuracy(), last.accuracy()),
                     number(last.has_sampler_mismatch(), last.sampler_mismatch()),
                     run.non_finite() > 0 ? std::to_string(run.non_finite()) : "",
                     run.ratio_outliers() > 0 ? std::to_string(run.ratio_outliers()) : "",
                     fmt::format("{:.0f} s", run.idle_seconds())});
  }
  return Line("runs", status.runs_size()) + (status.runs().empty() ? "" : Aligned(table));
}

std::string BadStepLines(const Status& status) {
  std::string text;
  for (const v1::RunSummary& run : status.runs()) {
    for (const v1::BadStep& step : run.bad_steps()) {
      const std::string rank = step.rank() < 0 ? "" : fmt::format("  rank {}", step.rank());
      text += Printable(fmt::format("  {}  step {}{}  request {}  {:.0f} s ago: {}", run.name(),
                                    step.step(), rank, step.request_id(), step.age_seconds(),
                                    Summary(step))) +
              "\n";
    }
  }
  return text.empty() ? "" : "bad steps\n" + text;
}

// `before` is an earlier status of the same process, or null.
std::string Page(const std::string& address, const Status& status, const Status* before) {
  std::string text = Line("server", fmt::format("lossd {} at {}, up {:.0f} s", status.version(),
                                                address, status.uptime_seconds()));
  text += Line("device", fmt::format("{} ({})", status.device(), status.device_model()));
  text += Line("kernels", fmt::format("{}", fmt::join(status.kernels(), ", ")));
  for (const Status::Rank& rank : status.ranks()) {
    if (!rank.healthy()) text += Line("FAILED", rank.device());
  }
  // A server with tokens does not say what other clients use.
  const auto part = [](bool known, int64_t bytes, const char* of) {
    return known ? FormatSize(bytes) + of : "";
  };
  text += Line("memory", part(status.has_memory_used_bytes(), status.memory_used_bytes(), " of ") +
                             FormatSize(status.memory_total_bytes()));
  text += Line("workspace", part(status.has_kept_bytes(), status.kept_bytes(), " kept of ") +
                                FormatSize(status.workspace_bytes()));
  text += Line("head cache",
               fmt::format("{}, {} hits, {} misses, {} evictions", FormatSize(status.cache_bytes()),
                           status.cache_hits(), status.cache_misses(), status.cache_evictions()));
  text += Line("clients", status.leases());
  text += Line("open steps", status.steps());
  if (status.has_queued()) text += Line("queued", status.queued());
  text += Line("forwards", status.forwards());
  if (before != nullptr) {
    const double seconds = status.uptime_seconds() - before->uptime_seconds();
    text += Line("throughput", fmt::format("{:.1f} forwards/s, {:.0f} tokens/s",
                                           (status.forwards() - before->forwards()) / seconds,
                                           (status.tokens() - before->tokens()) / seconds));
  }
  return text + RunLines(status, before) + BadStepLines(status) + HeadLines(status);
}

// A terminal is redrawn in place. Elsewhere, an empty line ends each page.
void Draw(const std::string& page) {
  if (isatty(STDOUT_FILENO) != 0) {
    fmt::print("\x1b[H\x1b[J{}", page);
  } else {
    fmt::print("{}\n", page);
  }
  std::fflush(stdout);
}

struct Watched {
  std::string address;
  std::optional<Status> last = {};  // nothing while the server is away

  std::string Refresh(const StatusFetcher& fetch) {
    const std::optional<Status> before = std::exchange(last, std::nullopt);
    const Status& status = last.emplace(fetch(address));
    const bool same = before && status.uptime_seconds() > before->uptime_seconds() &&
                      status.forwards() >= before->forwards();
    return Page(address, status, same ? &*before : nullptr);
  }
};

// Every server's. If none answers and one `must`, throws the last error.
std::string Pages(std::vector<Watched>& servers, const StatusFetcher& fetch, bool must) {
  std::vector<std::string> pages;
  for (Watched& server : servers) {
    try {
      pages.push_back(server.Refresh(fetch));
      must = false;
    } catch (const Error& error) {
      if (must && &server == &servers.back()) throw;
      pages.push_back(
          Line("server", fmt::format("{} does not answer: {}", server.address, error.what())));
    }
  }
  return fmt::format("{}", fmt::join(pages, "\n"));
}

}  // namespace

int ShowStatus(const std::vector<std::string>& addresses, const StatusFetcher& fetch,
               std::optional<double> watch_seconds) {
  if (watch_seconds && !(*watch_seconds >= 0.05 && *watch_seconds <= 3600)) {
    Refuse("--watch: got {}, want from 0.05 to 3600 seconds", *watch_seconds);
  }
  std::vector<Watched> servers;
  servers.reserve(addresses.size());
  for (const std::string& address : addresses) servers.push_back({address});
  // A wrong address or token ends the command.
  const std::string first = Pages(servers, fetch, /*must=*/true);
  if (!watch_seconds) {
    fmt::print("{}", first);
    return std::ranges::all_of(servers, [](const Watched& at) { return at.last.has_value(); }) ? 0
                                                                                               : 1;
  }
  for (Draw(first);; Draw(Pages(servers, fetch, /*must=*/false))) {
    std::this_thread::sleep_for(std::chrono::duration<double>(*watch_seconds));
  }
}

}  // namespace lossd
