{{- /* One StatefulSet for each host of a server. Pod N of every one belongs to replica N. */}}
{{- $auth := .Values.auth }}
{{- $shards := .Values.shards }}
{{- $name := include "lossd.name" . }}
{{- $joins := gt (int $shards.hosts) 1 }}
{{- $sharded := or $joins (gt (int $shards.devices) 1) }}
{{- if not (or $auth.tokenSecret $auth.clientCaSecret $auth.insecure) }}
{{- fail "auth: got nothing, want auth.tokenSecret, auth.clientCaSecret or auth.insecure=true" }}
{{- end }}
{{- if and $auth.clientCaSecret (not $auth.tlsSecret) }}
{{- fail "auth.tlsSecret: got nothing, want one beside auth.clientCaSecret" }}
{{- end }}
{{- if and $joins (not $shards.secret) }}
{{- fail "shards.secret: got nothing, want one for several hosts" }}
{{- end }}
{{- $resources := deepCopy .Values.resources }}
{{- if .Values.gpu.enabled }}
{{- $resources = mergeOverwrite $resources (dict "limits" (dict .Values.gpu.resource $shards.devices)) }}
{{- end }}
{{- range $host := until (int $shards.hosts) }}
{{- with $ }}
{{- $serves := eq $host 0 }}
{{- $secrets := dict "group" (ternary $shards.secret "" $joins) }}
{{- if $serves }}
{{- $secrets = merge $secrets (dict "token" $auth.tokenSecret "tls" $auth.tlsSecret "client-ca" $auth.clientCaSecret) }}
{{- end }}
{{- $claim := ternary .Values.heads.claim "" $serves }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}{{ if not $serves }}-host{{ $host }}{{ end }}
  labels: {{- include "lossd.labels" . | nindent 4 }}
spec:
  serviceName: {{ $name }}
  replicas: {{ .Values.replicas }}
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "lossd.selector" . | nindent 6 }}
      app.kubernetes.io/component: host{{ $host }}
  template:
    metadata:
      labels:
        {{- include "lossd.labels" . | nindent 8 }}
        app.kubernetes.io/component: host{{ $host }}
      annotations: {{- toYaml .Values.podAnnotations | nindent 8 }}
    spec:
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 20 }}
      automountServiceAccountToken: false
      # A Service named lossd would otherwise fill the pod with LOSSD_ variables.
      enableServiceLinks: false
      securityContext:
        {{- /* A pod has no setting for ulimit -l, and only root gets an added capability. */}}
        runAsNonRoot: {{ not $shards.lockMemory }}
        runAsUser: {{ ternary 0 10001 $shards.lockMemory }}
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
          env:
            {{- if and $joins $serves }}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            {{- else if $joins }}
            - name: REPLICA
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          args:
            - serve
            - --device={{ include "lossd.devices" . }}
            - --log-level={{ .Values.logLevel }}
            - --log-format=json
            - --drain-seconds={{ .Values.drainSeconds }}
            {{- if $sharded }}
            - --join-seconds={{ $shards.joinSeconds }}
            - --rank-timeout-seconds={{ $shards.rankTimeoutSeconds }}
            {{- end }}
            {{- if $joins }}
            - --rendezvous={{ ternary "$(POD_IP)" (printf "%s-$(REPLICA).%s" $name $name) $serves }}:50052
            - --world-size={{ mul $shards.hosts $shards.devices }}
            - --rank={{ mul $host $shards.devices }}
            - --group-secret-file=/secrets/group/secret
            {{- end }}
            {{- if $serves }}
            {{- include "lossd.servingArgs" . | nindent 12 }}
          # The other hosts need no probes, as every rank exits once any is lost.
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9464}
          startupProbe:
            {{- include "lossd.probe" . | nindent 12 }}
            failureThreshold: {{ div (add .Values.startupSeconds (ternary $shards.joinSeconds 0 $sharded)) 5 }}
          readinessProbe:
            {{- include "lossd.probe" . | nindent 12 }}
            failureThreshold: 2
          livenessProbe:
            {{- include "lossd.probe" . | nindent 12 }}
            failureThreshold: 12
            {{- end }}
          resources: {{- toYaml $resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]{{ if $shards.lockMemory }}, add: [IPC_LOCK]{{ end }}}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if $sharded }}
            - {name: shm, mountPath: /dev/shm}
            {{- end }}
            {{- range $volume, $secret := $secrets }}
            {{- if $secret }}
            - {name: {{ $volume }}, mountPath: /secrets/{{ $volume }}, readOnly: true}
            {{- end }}
            {{- end }}
            {{- if $claim }}
            - {name: models, mountPath: /models, readOnly: true}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- if $sharded }}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ $shards.sharedMemory | quote }}}
        {{- end }}
        {{- range $volume, $secret := $secrets }}
        {{- if $secret }}
        - name: {{ $volume }}
          secret: {secretName: {{ $secret | quote }}, defaultMode: 288}  # 0440
        {{- end }}
        {{- end }}
        {{- with $claim }}
        - name: models
          persistentVolumeClaim: {claimName: {{ . | quote }}, readOnly: true}
        {{- end }}
{{- end }}
{{- end }}
