#include "bench/load/results.h"

#include <fmt/format.h>

#include <cmath>
#include <numeric>

#include "server/telemetry/codes.h"

namespace lossd::load {
namespace {

using Samples = std::vector<const Sample*>;

constexpr size_t kMostProblems = 10;

// In milliseconds, by nearest rank, over the successful requests. Null if there are none.
template <class Seconds>
Json Distribution(const Samples& samples, Seconds seconds) {
  Vector ms;
  for (const Sample* sample : samples) {
    if (!sample->code) ms.push_back(1e3 * std::invoke(seconds, *sample));
  }
  std::ranges::sort(ms);
  Json json;
  for (const auto& [key, percent] :
       {std::pair{"p50", 50}, {"p90", 90}, {"p99", 99}, {"max", 100}}) {
    json[key] = ms.empty() ? Json() : Json(ms[(ms.size() * percent + 99) / 100 - 1]);
  }
  json["mean"] = ms.empty() ? Json() : Json(std::reduce(ms.begin(), ms.end()) / ms.size());
  return json;
}

Json Figures(const Samples& samples, double seconds) {
  const auto count = [&](auto holds) { return std::ranges::count_if(samples, holds); };
  const auto rate = [&](double amount) { return seconds > 0 ? amount / seconds : 0; };
  int64_t tokens = 0;
  std::map<std::string, int64_t> statuses;
  for (const Sample* sample : samples) {
    tokens += sample->tokens;
    ++statuses[StatusName(sample->code)];
  }
  Json json = {{"requests", samples.size()},
               {"errors", count([](const Sample* at) { return at->code && !at->abandoned; })},
               {"statuses", statuses},
               {"checked", count(&Sample::checked)},
               {"wrong", count(&Sample::wrong)},
               {"tokens", tokens},
               {"requests_per_second", rate(count([](const Sample* at) { return !at->code; }))},
               {"tokens_per_second", rate(tokens)},
               {"latency_ms", Distribution(samples, &Sample::seconds)}};
  for (size_t i = 0; i < kStages.size(); ++i) {
    json["stages_ms"][kStages[i]] =
        Distribution(samples, [i](const Sample& at) { return at.stages[i]; });
  }
  return json;
}

Json Problems(const Point& point, const Measurement& measured) {
  std::vector<std::string> texts;
  const auto add = [&](const std::string& text) {
    if (texts.size() < kMostProblems && std::ranges::count(texts, text) == 0) texts.push_back(text);
  };
  for (const bool wrong : {true, false}) {  // the worst first
    for (const auto* samples : {&measured.wrong_in_warmup, &measured.samples}) {
      for (const Sample& sample : *samples) {
        if (sample.problem.empty() || sample.wrong != wrong) continue;
        add(fmt::format("{}: {}: {}", point.mix[sample.workload].loss,
                        wrong ? "wrong reply" : StatusName(sample.code), sample.problem));
      }
    }
  }
  for (const std::string& error : measured.swap_errors) add("swapping a head: " + error);
  return texts;
}

std::string Text(const Json& value, int decimals = 0) {
  if (value.is_string()) return value;
  if (!value.is_number_float()) return value.is_null() ? "-" : value.dump();
  return fmt::format("{:.{}f}", value.get<double>(), decimals);
}

std::string Name(const Json& workload) {
  return fmt::format("{} {}x{}x{} {} {}", Text(workload["loss"]), Text(workload["shape"]["tokens"]),
                     Text(workload["shape"]["hidden"]), Text(workload["shape"]["vocab"]),
                     Text(workload["dtype"]), Text(workload["transport"]));
}

// The first column is aligned left, and the others right.
std::string Aligned(const std::vector<std::vector<std::string>>& rows) {
  std::vector<size_t> widths(rows[0].size());
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const auto& row : rows) {
    text += fmt::format("{:<{}}", row[0], widths[0]);
    for (size_t i = 1; i < row.size(); ++i) text += fmt::format("  {:>{}}", row[i], widths[i]);
    text += "\n";
  }
  return text;
}

template <class Parts, class Label>
std::string RowForEach(const Parts& parts, const char* title, Label label) {
  std::vector<std::vector<std::string>> rows = {{title, "requests", "errors", "wrong", "requests/s",
                                                 "tokens/s", "p50 ms", "p90 ms", "p99 ms"}};
  const bool whole_runs = parts[0].contains("unsent");
  if (whole_runs) rows[0].insert(rows[0].end(), {"GB/s", "unsent"});
  for (const Json& part : parts) {
    const Json& ms = part["latency_ms"];
    rows.push_back({label(part), Text(part["requests"]), Text(part["errors"]), Text(part["wrong"]),
                    Text(part["requests_per_second"], 1), Text(part["tokens_per_second"]),
                    Text(ms["p50"], 2), Text(ms["p90"], 2), Text(ms["p99"], 2)});
    if (!whole_runs) continue;
    rows.back().insert(rows.back().end(),
                       {Text(part["gigabytes_per_second"], 3), Text(part["unsent"])});
  }
  return Aligned(rows);
}

std::string InFull(const Json& run) {
  std::vector<std::string> statuses;
  for (const auto& [name, count] : run["statuses"].items())
    statuses.push_back(Text(count) + " " + name);
  if (run["unsent"] > 0) statuses.push_back(Text(run["unsent"]) + " more never sent");
  const Json& mix = run["workloads"];
  std::string text = fmt::format(
      "workload    {}\n"
      "requests    {} in {} s: {}\n"
      "throughput  {} requests/s, {} tokens/s, {} GB/s\n"
      "checked     {} replies, {} wrong\n",
      mix.size() == 1 ? Name(mix[0]) : fmt::format("a mix of {}", mix.size()),
      Text(run["requests"]), Text(run["seconds"], 1), fmt::join(statuses, ", "),
      Text(run["requests_per_second"], 1), Text(run["tokens_per_second"]),
      Text(run["gigabytes_per_second"], 3), Text(run["checked"]), Text(run["wrong"]));
  if (run["head_swaps"] > 0) text += fmt::format("head swaps  {}\n", Text(run["head_swaps"]));

  std::vector<std::vector<std::string>> rows = {{"ms", "p50", "p90", "p99", "max", "mean"}};
  const auto add = [&](const std::string& name, const Json& distribution) {
    rows.push_back({name});
    for (const Json& value : distribution) rows.back().push_back(Text(value, 2));
  };
  add("latency", run["latency_ms"]);
  for (const auto& [name, distribution] : run["stages_ms"].items()) add("  " + name, distribution);
  text += "\n" + Aligned(rows);
  return mix.size() == 1 ? text : text + "\n" + RowForEach(mix, "workload", Name);
}

}  // namespace

Json Summarize(const Settings& settings, const Point& point, const Measurement& measured) {
  Samples all;
  std::vector<Samples> by_workload(point.mix.size());
  for (const Sample& sample : measured.samples) {
    all.push_back(&sample);
    by_workload[sample.workload].push_back(&sample);
  }
  Json json = {{"label", point.label},
               {"device", settings.device.name()},
               {"concurrency", point.concurrency},
               {"rate", point.rate ? Json(*point.rate) : Json()},
               {"seconds", measured.seconds}};
  json.update(Figures(all, measured.seconds));
  json["errors"] = json["errors"].get<size_t>() + measured.swap_errors.size();
  for (const char* key : {"checked", "wrong"}) {
    json[key] = json[key].get<size_t>() + measured.wrong_in_warmup.size();
  }
  json["gigabytes_per_second"] = measured.seconds > 0 ? measured.bytes / measured.seconds / 1e9 : 0;
  json["unsent"] = measured.unsent;
  json["head_swaps"] = measured.swaps;
  json["problems"] = Problems(point, measured);
  for (size_t i = 0; i < point.mix.size(); ++i) {
    const Workload& of = point.mix[i];
    Json workload = {{"loss", of.loss},
                     {"shape", {{"tokens", of.tokens}, {"hidden", of.hidden}, {"vocab", of.vocab}}},
                     {"dtype", NameOf(of.dtype)},
                     {"transport", measured.transports[i]}};
    workload.update(Figures(by_workload[i], measured.seconds));
    json["workloads"].push_back(workload);
  }
  return json;
}

Json Combine(const std::vector<Json>& runs) {
  Json json;
  for (const char* key : {"requests", "errors", "checked", "wrong"}) {
    int64_t total = 0;
    for (const Json& run : runs) total += run[key].get<int64_t>();
    json[key] = total;
  }
  json["runs"] = runs;
  return runs.size() == 1 && Text(runs[0]["label"]).empty() ? runs[0] : json;
}

std::string Table(const std::vector<Json>& runs) {
  if (runs.size() == 1) return InFull(runs[0]);
  return RowForEach(runs, "run", [](const Json& run) { return Text(run["label"]); });
}

}  // namespace lossd::load
