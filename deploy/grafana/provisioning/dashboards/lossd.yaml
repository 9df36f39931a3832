apiVersion: 1
providers:
  - name: lossd
    folder: lossd
    type: file
    options:
      path: /etc/grafana/dashboards
