global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yaml

scrape_configs:
  - job_name: lossd  # the alerts and the Service dashboard look for this name
    static_configs:
      - targets: ["lossd:9464"]
