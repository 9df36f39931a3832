image:
  repository: ""  # required: where you pushed the image
  tag: ""  # the chart's appVersion if empty
  pullPolicy: IfNotPresent
  pullSecrets: []

# Independent servers. A client must stay with one, so each has its own address.
replicas: 1

gpu:
  enabled: true
  resource: nvidia.com/gpu

# Each server splits its heads by vocabulary over devices x hosts ranks.
shards:
  devices: 1  # GPUs in each pod
  hosts: 1  # pods in each server
  secret: ""  # required with several hosts: an existing Secret, whose key `secret` they share
  joinSeconds: 300
  rankTimeoutSeconds: 60
  sharedMemory: 1Gi  # /dev/shm, for NCCL
  lockMemory: false  # for NCCL over RDMA: runs as root, with IPC_LOCK as the only capability

# Of each pod. The GPUs are added to the limits.
resources:
  requests: {cpu: "4", memory: 8Gi}

# Names of existing Secrets. With no token and no client certificates, `insecure` must be set.
auth:
  tokenSecret: ""  # its key `token` is the token file
  tlsSecret: ""  # of type kubernetes.io/tls
  clientCaSecret: ""  # its key `ca.crt` must have signed clients' certificates
  insecure: false

heads:
  claim: ""  # a PersistentVolumeClaim with checkpoints, mounted read-only at /models
  paths: {}  # teacher: /models/Qwen3-8B

workspace: ""  # such as 40GiB; half the GPU if empty
drainSeconds: 30
startupSeconds: 600  # for loading the heads
logLevel: info
extraArgs: []  # for the first host, which serves
extraEnv: []  # for every host: {name: NCCL_SOCKET_IFNAME, value: eth0}

# The first two need the Prometheus Operator, and the third Grafana's dashboard sidecar.
monitoring:
  serviceMonitor: false
  alerts: false
  dashboards: false
  interval: 15s
  labels: {}  # what your Prometheus selects on

runtimeClassName: ""
nodeSelector: {}
affinity: {}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
podAnnotations: {}
