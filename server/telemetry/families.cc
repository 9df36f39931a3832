#include "server/telemetry/families.h"

#include <algorithm>
#include <cmath>

namespace lossd {

using prometheus::MetricFamily;
using prometheus::MetricType;

void Families::Gauge(const std::string& name, const std::string& help, double value,
                     Labels labels) {
  Add(name, help, MetricType::Gauge, std::move(labels)).gauge.value = value;
}

void Families::Counter(const std::string& name, const std::string& help, double value,
                       Labels labels) {
  Add(name, help, MetricType::Counter, std::move(labels)).counter.value = value;
}

void Families::Histogram(const std::string& name, const std::string& help,
                         std::span<const double> bounds, std::span<const uint64_t> counts,
                         double sum, Labels labels) {
  auto& histogram = Add(name, help, MetricType::Histogram, std::move(labels)).histogram;
  histogram.sample_sum = sum;
  for (size_t i = 0; i < counts.size(); ++i) {
    histogram.sample_count += counts[i];
    histogram.bucket.push_back({histogram.sample_count, i < bounds.size() ? bounds[i] : INFINITY});
  }
}

void Families::Append(const std::vector<MetricFamily>& families) {
  families_.insert(families_.end(), families.begin(), families.end());
}

prometheus::ClientMetric& Families::Add(const std::string& name, const std::string& help,
                                        MetricType type, Labels labels) {
  auto family = std::ranges::find(families_, name, &MetricFamily::name);
  if (family == families_.end()) family = families_.insert(family, {name, help, type, {}});
  prometheus::ClientMetric& metric = family->metric.emplace_back();
  metric.label = std::move(labels);
  return metric;
}

}  // namespace lossd
