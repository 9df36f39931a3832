{{- $auth := .Values.auth }}
{{- if not (or $auth.tokenSecret $auth.clientCaSecret $auth.insecure) }}
{{- fail "auth: got nothing, want auth.tokenSecret, auth.clientCaSecret or auth.insecure=true" }}
{{- end }}
{{- if and $auth.clientCaSecret (not $auth.tlsSecret) }}
{{- fail "auth.tlsSecret: got nothing, want one beside auth.clientCaSecret" }}
{{- end }}
{{- $resources := deepCopy .Values.resources }}
{{- if .Values.gpu.enabled }}
{{- $resources = mergeOverwrite $resources (dict "limits" (dict .Values.gpu.resource 1)) }}
{{- end }}
{{- $secrets := dict "token" $auth.tokenSecret "tls" $auth.tlsSecret "client-ca" $auth.clientCaSecret }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "lossd.name" . }}
  labels: {{- include "lossd.labels" . | nindent 4 }}
spec:
  serviceName: {{ include "lossd.name" . }}
  replicas: {{ .Values.replicas }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "lossd.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "lossd.labels" . | nindent 8 }}
      annotations: {{- toYaml .Values.podAnnotations | nindent 8 }}
    spec:
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 20 }}
      automountServiceAccountToken: false
      # A Service named lossd would otherwise fill the pod with LOSSD_ variables.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ . | quote }}
      {{- end }}
      imagePullSecrets: {{- toYaml .Values.image.pullSecrets | nindent 8 }}
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
      affinity: {{- toYaml .Values.affinity | nindent 8 }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      containers:
        - name: lossd
          image: "{{ required "image.repository: got nothing, want where you pushed the image" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            - --listen=0.0.0.0:50051
            - --metrics-listen=0.0.0.0:9464
            # Not `auto`: a pod that cannot reach its GPU must fail, not go on with the CPU.
            - --device={{ ternary "cuda:0" "cpu" .Values.gpu.enabled }}
            - --drain-seconds={{ .Values.drainSeconds }}
            - --log-level={{ .Values.logLevel }}
            - --log-format=json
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
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9464}
          startupProbe:
            {{- include "lossd.probe" . | nindent 12 }}
            failureThreshold: {{ div .Values.startupSeconds 5 }}
          readinessProbe:
            {{- include "lossd.probe" . | nindent 12 }}
            failureThreshold: 2
          livenessProbe:
            {{- include "lossd.probe" . | nindent 12 }}
            failureThreshold: 12
          resources: {{- toYaml $resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- range $name, $secret := $secrets }}
            {{- if $secret }}
            - {name: {{ $name }}, mountPath: /secrets/{{ $name }}, readOnly: true}
            {{- end }}
            {{- end }}
            {{- if .Values.heads.claim }}
            - {name: models, mountPath: /models, readOnly: true}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- range $name, $secret := $secrets }}
        {{- if $secret }}
        - name: {{ $name }}
          secret: {secretName: {{ $secret | quote }}, defaultMode: 288}  # 0440
        {{- end }}
        {{- end }}
        {{- with .Values.heads.claim }}
        - name: models
          persistentVolumeClaim: {claimName: {{ . | quote }}, readOnly: true}
        {{- end }}
