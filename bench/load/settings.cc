#include "bench/load/settings.h"

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <charconv>

#include "base/fail.h"
#include "base/size.h"
#include "bench/load/losses.h"
#include "kernels/backend.h"
#include "lossd/engine.h"

namespace lossd::load {
namespace {

using Texts = std::vector<std::string>;

// The flags that describe requests. Their lists are mixed, or swept if --sweep names them.
struct Axis {
  std::string name;
  const char* help;
  Texts values;
  void (*apply)(const std::string& text, Workload& workload);
};

template <class Number>
Number Parse(const char* flag, const std::string& text, Number least, Number most) {
  Number value = 0;
  const char* end = text.data() + text.size();
  const auto read = std::from_chars(text.data(), end, value);
  if (read.ec != std::errc() || read.ptr != end || !(value >= least && value <= most)) {
    Refuse("{}: got '{}', want a number from {} to {}", flag, text, least, most);
  }
  return value;
}

int64_t Count(const char* flag, const std::string& text, int64_t least = 1) {
  return Parse<int64_t>(flag, text, least, 1 << 24);
}

DType ParseDType(const std::string& text) {
  if (text == "bfloat16" || text == "bf16") return DType::kBF16;
  if (text == "float16" || text == "fp16") return DType::kF16;
  if (text == "float32" || text == "fp32") return DType::kF32;
  Refuse("--dtype: got '{}', want bfloat16, float16 or float32", text);
}

Device ParseDevice(const std::string& text) {
  if (text == "cpu") return {};
  if (text == "auto") return CudaProblem().empty() ? Device{0} : Device{};
  if (text == "cuda") return {0};
  if (!text.starts_with("cuda:")) Refuse("--device: got '{}', want auto, cpu or cuda:N", text);
  return {Parse("--device", text.substr(5), 0, 1023)};
}

std::vector<Axis> Axes() {
  using Text = const std::string&;
  return {
      {"loss",
       "A field of Loss in losses.proto",
       {"grpo"},
       [](Text text, Workload& to) { to.loss = FindLoss(text).name; }},
      {"tokens",
       "Tokens of a request",
       {"1024"},
       [](Text text, Workload& to) { to.tokens = Count("--tokens", text); }},
      {"hidden",
       "The hidden size",
       {"256"},
       [](Text text, Workload& to) { to.hidden = Count("--hidden", text); }},
      {"vocab",
       "The vocabulary size",
       {"8192"},
       [](Text text, Workload& to) { to.vocab = Count("--vocab", text, 2); }},
      {"dtype",
       "bfloat16, float16 or float32",
       {"bfloat16"},
       [](Text text, Workload& to) { to.dtype = ParseDType(text); }},
      {"transport",
       "auto, grpc, shm or cuda_ipc",
       {"auto"},
       [](Text text, Workload& to) { to.transport = ParseTransport("--transport", text); }},
  };
}

// Gives each workload of `mix` each of `values`, which read VALUE or VALUE:SHARE.
std::vector<Workload> Crossed(const std::vector<Workload>& mix, const Axis& axis,
                              const Texts& values) {
  std::vector<Workload> crossed;
  for (const Workload& base : mix) {
    for (const std::string& value : values) {
      Workload& workload = crossed.emplace_back(base);
      const size_t colon = value.find(':');
      axis.apply(value.substr(0, colon), workload);
      if (colon == std::string::npos) continue;
      workload.share *= Parse(("--" + axis.name).c_str(), value.substr(colon + 1), 1e-6, 1e6);
    }
  }
  return crossed;
}

// Each point once for each value. More than one value is a sweep, and shows in the label.
template <class Apply>
void Sweep(std::vector<Point>& points, const std::string& name, const Texts& values, Apply apply) {
  std::vector<Point> swept;
  for (const Point& base : points) {
    for (const std::string& value : values) {
      Point& point = swept.emplace_back(base);
      apply(value, point);
      if (values.size() == 1) continue;
      point.label += fmt::format("{}{}={}", point.label.empty() ? "" : " ", name, value);
    }
  }
  points = std::move(swept);
}

std::vector<Point> Points(const std::vector<Axis>& axes, const Texts& swept, Texts concurrency,
                          const Texts& rates) {
  std::vector<Point> points = {{.mix = {{.share = 1}}}};
  for (const Axis& axis : axes) {
    if (std::ranges::count(swept, axis.name) == 0) {
      for (Point& point : points) point.mix = Crossed(point.mix, axis, axis.values);
      continue;
    }
    Sweep(points, axis.name, axis.values, [&](const std::string& value, Point& point) {
      point.mix = Crossed(point.mix, axis, {value});
    });
  }
  if (concurrency.empty()) concurrency = {rates.empty() ? "1" : "16"};
  Sweep(points, "concurrency", concurrency, [](const std::string& value, Point& point) {
    point.concurrency = Parse("--concurrency", value, 1, 1024);
  });
  if (rates.empty()) return points;
  Sweep(points, "rate", rates, [](const std::string& value, Point& point) {
    point.rate = Parse("--rate", value, 1e-3, 1e6);
  });
  return points;
}

template <class Number>
void AddNumber(CLI::App& app, const char* flag, Number& to, Number least, Number most,
               const char* help) {
  const auto set = [=, &to](const std::string& text) { to = Parse(flag, text, least, most); };
  app.add_option_function<std::string>(flag, set, help)
      ->type_name("NUMBER")
      ->default_str(fmt::format("{}", to));
}

}  // namespace

Settings ParseFlags(int argc, char** argv) {
  Settings to{.address = "127.0.0.1:50051"};
  to.client.run = "lossd-load";
  to.client.training_metrics = false;
  std::string device = "auto";
  std::string workspace;
  std::string gradients = "hidden";
  std::string heads = "named";
  std::vector<Axis> axes = Axes();
  Texts names;
  Texts swept;
  Texts concurrency;
  Texts rates;

  CLI::App app("Loads a lossd server, measures it and checks its replies.", "lossd-load");
  app.set_version_flag("--version", "lossd-load " LOSSD_VERSION);
  app.option_defaults()->always_capture_default()->group("Server");
  app.add_option("--address", to.address, "HOST:PORT or unix:PATH; a list spreads the clients")
      ->envname("LOSSD_ADDRESS");
  app.add_option("--run", to.client.run, "Feeds the server's training metrics, under this name")
      ->each([&](const std::string& /*name*/) { to.client.training_metrics = true; });
  app.add_option("--token", to.client.token, "The server's token")->envname("LOSSD_TOKEN");
  app.add_option("--tls-ca", to.client.tls.ca, "The file that the server's certificate chains to");
  app.add_option("--tls-cert", to.client.tls.cert, "This client's certificate file");
  app.add_option("--tls-key", to.client.tls.key, "Its key file");
  AddNumber(app, "--timeout", to.client.call_seconds, 1e-3, 1e6, "Seconds for one call");
  CLI::Option* local = app.add_flag("--in-process", to.in_process, "Use no server: the baseline");
  app.add_option("--workspace", workspace, "Scratch memory in process [5GiB]")->needs(local);

  app.option_defaults()->group("Requests; a list, of VALUE or VALUE:SHARE, is a mix");
  for (Axis& axis : axes) {
    app.add_option("--" + axis.name, axis.values, axis.help)->delimiter(',');
    names.push_back(axis.name);
  }
  app.option_defaults()->group("Requests");
  app.add_option("--device", device, "Where the tensors are: auto, cpu or cuda:N");
  AddNumber<int64_t>(app, "--sequences", to.sequences, 1, 1 << 24, "Sequences of a request");
  AddNumber(app, "--ragged", to.ragged, 0.0, 1.0, "The most of a sequence that is masked");
  app.add_option("--gradients", gradients, "all includes the head's")
      ->check(CLI::IsMember({"none", "hidden", "all"}));
  app.add_option("--heads", heads, "plain ones are hashed on every call")
      ->check(CLI::IsMember({"named", "plain"}));
  AddNumber<uint64_t>(app, "--seed", to.seed, 0, UINT32_MAX, "Of the data and the arrivals");

  app.option_defaults()->group("Load; a list is a sweep");
  app.add_option("--concurrency", concurrency, "Clients [1; 16 with --rate]")->delimiter(',');
  app.add_option("--rate", rates, "Poisson arrivals a second")->delimiter(',');
  app.add_option("--sweep", swept, "Request flags whose lists are swept, not mixed")
      ->delimiter(',')
      ->check(CLI::IsMember(names));
  app.option_defaults()->group("Run");
  AddNumber(app, "--duration", to.duration, 1e-3, 1e7, "Seconds of each measurement");
  AddNumber(app, "--warmup", to.warmup, 0.0, 1e7, "Seconds before each, unmeasured");
  AddNumber(app, "--swap-heads", to.swap_seconds, 0.0, 1e7, "Seconds between new weights");
  AddNumber(app, "--cancel", to.cancel_share, 0.0, 1.0, "The share of requests to abandon");
  AddNumber<int64_t>(app, "--check-every", to.check_every, 0, 1 << 30, "Replies for each check");
  app.add_option("--json", to.json, "A file for the results; - is standard output");
  app.add_flag("--quiet", to.quiet, "Show no progress");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    std::exit(app.exit(error) == 0 ? 0 : 1);
  }

  to.device = ParseDevice(device);
  to.workspace_bytes = workspace.empty() ? kDefaultWorkspace : ParseSize("--workspace", workspace);
  to.gradients = gradients == "none"  ? Wanted::kNone
                 : gradients == "all" ? Wanted::kAll
                                      : Wanted::kHidden;
  to.named_heads = heads == "named" && !to.in_process;
  to.points = Points(axes, swept, concurrency, rates);
  return to;
}

}  // namespace lossd::load
