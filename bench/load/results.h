// Turns measurements into JSON and tables. docs/load.md describes the keys.
#pragma once

#include <nlohmann/json.hpp>

#include "bench/load/runner.h"

namespace lossd::load {

using Json = nlohmann::ordered_json;

Json Summarize(const Settings& settings, const Point& point, const Measurement& measured);

// A single run as it is. Several go under "runs", beside their totals.
Json Combine(const std::vector<Json>& runs);

// One run in full, or a row for each of several.
std::string Table(const std::vector<Json>& runs);

}  // namespace lossd::load
