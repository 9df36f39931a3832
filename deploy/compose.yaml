# lossd with Prometheus and Grafana, on the CPU. Add `-f compose.gpu.yaml` for a GPU.
#
# Nothing here asks for a password, so the ports are published on loopback only.
services:
  lossd:
    build: ..
    image: lossd
    command: [serve, --listen, "0.0.0.0:50051", --metrics-listen, "0.0.0.0:9464", --insecure, --log-format, json]
    ports: ["127.0.0.1:50051:50051"]
    healthcheck:
      test: [CMD, lossd, status]
      interval: 30s
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    stop_grace_period: 30s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v2.53.4
    command: [--config.file=/etc/prometheus/prometheus.yaml, --storage.tsdb.path=/prometheus]
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:11.6.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/training.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
    depends_on: [prometheus]
    restart: unless-stopped

volumes:
  prometheus:
