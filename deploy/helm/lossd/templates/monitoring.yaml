{{- $monitoring := .Values.monitoring }}
{{- $labels := merge (include "lossd.labels" . | fromYaml) $monitoring.labels }}
{{- if $monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "lossd.name" . }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  # The alerts and the Service dashboard look for job="lossd".
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "lossd.selector" . | nindent 6 }}
  endpoints:
    - {port: metrics, interval: {{ $monitoring.interval | quote }}}
{{- end }}
{{- if $monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "lossd.name" . }}
  labels: {{- toYaml $labels | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboards }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "lossd.name" . }}-dashboards
  labels:
    {{- toYaml $labels | nindent 4 }}
    grafana_dashboard: "1"
data:
  {{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
  lossd-{{ base $path }}: {{ $.Files.Get $path | quote }}
  {{- end }}
{{- end }}
