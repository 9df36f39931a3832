{{/* Short enough for the suffixes of a host, and those that a StatefulSet adds to its pods' labels. */}}
{{- define "lossd.name" -}}
{{- ternary .Release.Name (printf "%s-lossd" .Release.Name) (contains "lossd" .Release.Name) | trunc 45 | trimSuffix "-" -}}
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

{{/* The flags of the server that only its first host takes. */}}
{{- define "lossd.servingArgs" -}}
{{- $auth := .Values.auth -}}
- --listen=0.0.0.0:50051
- --metrics-listen=0.0.0.0:9464
{{- with .Values.workspace }}
- {{ printf "--workspace=%s" . | quote }}
{{- end }}
{{- if $auth.tokenSecret }}
- --token-file=/secrets/token/token
{{- end }}
{{- if $auth.tlsSecret }}
- --tls-cert=/secrets/tls/tls.crt
- --tls-key=/secrets/tls/tls.key
{{- end }}
{{- if $auth.clientCaSecret }}
- --tls-client-ca=/secrets/client-ca/ca.crt
{{- end }}
{{- if $auth.insecure }}
- --insecure
{{- end }}
{{- range $name, $path := .Values.heads.paths }}
- {{ printf "--head=%s=%s" $name $path | quote }}
{{- end }}
{{- range .Values.extraArgs }}
- {{ . | quote }}
{{- end }}
{{- end }}

{{/* Not `auto`: a pod that cannot reach its GPUs must fail, not go on with the CPU. */}}
{{- define "lossd.devices" -}}
{{- range $index := until (int .Values.shards.devices) }}
{{- if $index }},{{ end }}{{ ternary (printf "cuda:%d" $index) "cpu" $.Values.gpu.enabled }}
{{- end }}
{{- end }}

{{/* The kubelet's gRPC probe cannot speak TLS. */}}
{{- define "lossd.probe" -}}
{{ if .Values.auth.tlsSecret }}tcpSocket{{ else }}grpc{{ end }}: {port: 50051}
periodSeconds: 5
timeoutSeconds: 5
{{- end }}
