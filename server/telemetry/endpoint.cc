#include "server/telemetry/endpoint.h"

#include <netdb.h>
#include <prometheus/collectable.h>
#include <prometheus/exposer.h>
#include <sys/socket.h>
#include <unistd.h>

#include <charconv>
#include <future>

#include "base/fail.h"
#include "server/telemetry/logging.h"

namespace lossd {
namespace {

class Source : public prometheus::Collectable {
 public:
  explicit Source(std::function<void(Families&)> collect) : collect_(std::move(collect)) {}

  // On a thread of its own: CivetWeb's have 100 KiB of stack, too little to call the GPU's driver.
  std::vector<prometheus::MetricFamily> Collect() const override {
    Families families;
    try {
      std::async(std::launch::async, collect_, std::ref(families)).get();
    } catch (const std::exception& error) {  // would otherwise unwind through C
      LogWithFields(spdlog::level::warn, "a scrape is incomplete", {{"error", error.what()}});
    }
    return families.Take();
  }

 private:
  std::function<void(Families&)> collect_;
};

// The part before the port. CivetWeb would read a comma as a list, and a bare port as all hosts.
// Debian builds it without IPv6.
std::string CheckedHost(const std::string& address) {
  const size_t colon = address.rfind(':');
  uint16_t port = 0;
  const char* end = address.data() + address.size();
  if (colon != std::string::npos && colon > 0 && address.find_first_of(", +:") == colon) {
    const auto read = std::from_chars(address.data() + colon + 1, end, port);
    if (read.ec == std::errc() && read.ptr == end) return address.substr(0, colon);
  }
  Refuse("--metrics-listen: got '{}', want HOST:PORT with an IPv4 host, or off",
         Printable(address));
}

// Opens a connection and closes it again.
void Knock(const std::string& address) {
  const size_t colon = address.rfind(':');
  const std::string host = address.substr(0, colon);
  const addrinfo hints{.ai_family = AF_INET, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(host.c_str(), address.c_str() + colon + 1, &hints, &found) != 0) return;
  for (const addrinfo* at = found; at != nullptr; at = at->ai_next) {
    const int file = socket(at->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (file < 0) continue;
    std::ignore = connect(file, at->ai_addr, at->ai_addrlen);
    close(file);
  }
  freeaddrinfo(found);
}

}  // namespace

Endpoint::Endpoint(const std::string& address, std::function<void(Families&)> collect)
    : source_(std::make_shared<Source>(std::move(collect))) {
  const std::string host = CheckedHost(address);
  try {
    // An idle connection holds a thread until its timeout.
    exposer_ = std::make_unique<prometheus::Exposer>(std::vector<std::string>{
        "listening_ports", address, "num_threads", "4", "request_timeout_ms", "5000"});
  } catch (const std::exception&) {
    Fail(Code::kUnavailable,
         "cannot serve metrics on {}: it is in use, or not an address of this host", address);
  }
  exposer_->RegisterCollectable(source_);
  address_ = fmt::format("{}:{}", host, exposer_->GetListeningPorts().at(0));
}

// CivetWeb sees that it should stop only every two seconds, or when a connection arrives.
Endpoint::~Endpoint() {
  const auto stopped = std::async(std::launch::async, [this] { exposer_.reset(); });
  while (stopped.wait_for(std::chrono::milliseconds(10)) != std::future_status::ready)
    Knock(address_);
}

}  // namespace lossd
