#include "server/cli/status.h"

#include <fmt/format.h>
#include <unistd.h>

#include <cstdio>
#include <thread>

#include "kernels/fail.h"
#include "kernels/tensor.h"
#include "server/engine/size.h"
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
    text += Printable(fmt::format("  {}  version {}  {} {}  {}", head.id(), head.version(),
                                  NameOf(weight.dtype), Describe(weight.shape),
                                  FormatSize(weight.bytes())));
    text += "\n";
  }
  return text;
}

// `before` is an earlier status of the same process, or null.
std::string Page(const std::string& address, const Status& status, const Status* before) {
  std::string text = Line("server", fmt::format("lossd {} at {}, up {:.0f} s", status.version(),
                                                address, status.uptime_seconds()));
  text += Line("device", fmt::format("{} ({})", status.device(), status.device_model()));
  text += Line("kernels", fmt::format("{}", fmt::join(status.kernels(), ", ")));
  text += Line("workspace", fmt::format("{} kept of {}", FormatSize(status.kept_bytes()),
                                        FormatSize(status.workspace_bytes())));
  text += Line("clients", status.leases());
  text += Line("open steps", status.steps());
  text += Line("forwards", status.forwards());
  if (before != nullptr) {
    const double seconds = status.uptime_seconds() - before->uptime_seconds();
    text += Line("throughput", fmt::format("{:.1f} forwards/s",
                                           (status.forwards() - before->forwards()) / seconds));
  }
  return text + HeadLines(status);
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

}  // namespace

int ShowStatus(const std::string& address, const std::function<Status()>& fetch,
               std::optional<double> watch_seconds) {
  if (watch_seconds && !(*watch_seconds >= 0.05 && *watch_seconds <= 3600)) {
    Refuse("--watch: got {}, want from 0.05 to 3600 seconds", *watch_seconds);
  }
  // Outside the loop, so that a wrong address or token ends the command.
  Status last = fetch();
  if (!watch_seconds) {
    fmt::print("{}", Page(address, last, nullptr));
    return 0;
  }
  Draw(Page(address, last, nullptr));
  for (bool away = false;;) {
    std::this_thread::sleep_for(std::chrono::duration<double>(*watch_seconds));
    try {
      const Status status = fetch();
      const bool same = !away && status.uptime_seconds() > last.uptime_seconds() &&
                        status.forwards() >= last.forwards();
      Draw(Page(address, status, same ? &last : nullptr));
      last = status;
      away = false;
    } catch (const Error& error) {
      Draw(Line("server", fmt::format("{} does not answer: {}", address, error.what())));
      away = true;
    }
  }
}

}  // namespace lossd
