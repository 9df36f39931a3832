{{/* Short enough for the suffixes that a StatefulSet adds to its pods' labels. */}}
{{- define "lossd.name" -}}
{{- ternary .Release.Name (printf "%s-lossd" .Release.Name) (contains "lossd" .Release.Name) | trunc 52 | trimSuffix "-" -}}
{{- end }}

{{- define "lossd.selector" -}}
app.kubernetes.io/name: lossd
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "lossd.labels" -}}
{{ include "lossd.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The kubelet's gRPC probe cannot speak TLS. */}}
{{- define "lossd.probe" -}}
{{ if .Values.auth.tlsSecret }}tcpSocket{{ else }}grpc{{ end }}: {port: 50051}
periodSeconds: 5
timeoutSeconds: 5
{{- end }}
