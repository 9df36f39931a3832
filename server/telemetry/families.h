// Builds the metric families of one scrape from values that are kept elsewhere.
#pragma once

#include <prometheus/metric_family.h>

#include <span>
#include <string>
#include <vector>

namespace lossd {

class Families {
 public:
  using Labels = std::vector<prometheus::ClientMetric::Label>;

  // Each adds one series. A name always comes with the same type and help.
  void Gauge(const std::string& name, const std::string& help, double value, Labels labels = {});
  void Counter(const std::string& name, const std::string& help, double value, Labels labels = {});
  // `counts` are not cumulative, and end with one for the values above all `bounds`.
  void Histogram(const std::string& name, const std::string& help, std::span<const double> bounds,
                 std::span<const uint64_t> counts, double sum, Labels labels);

  void Append(const std::vector<prometheus::MetricFamily>& families);
  std::vector<prometheus::MetricFamily> Take() { return std::move(families_); }

 private:
  prometheus::ClientMetric& Add(const std::string& name, const std::string& help,
                                prometheus::MetricType type, Labels labels);

  std::vector<prometheus::MetricFamily> families_;
};

}  // namespace lossd
