# docs/kubernetes.md is the guide. values.schema.json refuses unknown keys.

# `single`: one pod that runs every stage, with its queues on a volume.
# `stages`: a Deployment for control and for each stage, with the queues in a NATS cluster.
shape: single

image:
  # Required. The image of the Dockerfile's default target, in your registry.
  repository: ""
  # By default the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Required. The text of opgate.yaml: --set-file config=opgate.yaml
config: ""
# The text of each script, by the name that the config gives it: --set-file 'scripts.product\.js=product.js'
scripts: {}
# Before an install or an upgrade changes anything, a Job runs `opgate validate` on the new config.
configCheck:
  enabled: true
  # Such as --strict or --connect.
  flags: []

# Required. The name of a Secret that you have created. Each of its keys becomes a variable.
# It must hold OPGATE_TOKEN, and NATS_PASSWORD if the chart runs NATS.
secret: ""
# More variables, by name. A value is text, or `{valueFrom: …}` as in a container.
env:
  OPGATE_LOG_FORMAT: json
  # Without this, a pod starts a thread and a script worker for each core of its node.
  OPGATE_THREADS: "2"
# More Secrets or ConfigMaps of variables, as in a container.
envFrom: []
# The names of Secrets to mount. Each key is the file /etc/opgate-secrets/<Secret>/<key>.
secretMounts: []
# Any other volumes, as in a pod and a container.
volumes: []
volumeMounts: []

tls:
  # The name of a Secret with tls.crt and tls.key. The API, the console and control's metrics then use HTTPS.
  secret: ""

# The API and the console.
service:
  type: ClusterIP
  port: 7400
  annotations: {}

single:
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 2Gi}
  # The volume holds checkpoints, queues and dead letters. `helm uninstall` leaves it.
  volume:
    size: 10Gi
    storageClass: ""
    existingClaim: ""

stages:
  # Each service below may set its own `replicas`, `resources` and `env`. `replicas: 0` leaves a service out.
  defaults:
    replicas: 2
    resources:
      requests: {cpu: 50m, memory: 128Mi}
      limits: {memory: 1Gi}
  control: {}
  tailer: {}
  router: {}
  processor: {}
  publisher-rest: {}
  publisher-stream: {}
  publisher-elastic: {}
  publisher-stats: {}
  publisher-mongo: {}

# The three NATS nodes of `shape: stages`.
nats:
  # To use a NATS of your own, turn this off and set the variable OPGATE_NATS.
  enabled: true
  image:
    repository: nats
    # A cluster needs 2.10.27 or later.
    tag: 2.10.27-alpine
    pullPolicy: IfNotPresent
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 2Gi}
  # For each node. Each queue reserves its `max_queue_size`, 256MiB by default.
  volume:
    size: 20Gi
    storageClass: ""

# One budget for each Deployment. The budget for NATS always allows one node to be down.
disruptionBudget:
  enabled: true
  maxUnavailable: 1

monitoring:
  # These two need the Prometheus Operator. `labels` are those by which your Prometheus selects them.
  podMonitor:
    enabled: false
    labels: {}
    interval: 15s
    # With `tls.secret`. By default Prometheus trusts that Secret's ca.crt, and expects the Service's name.
    tlsConfig: {}
  rules:
    enabled: false
    labels: {}
    # The names of alerts to leave out.
    disabled: []
  # A ConfigMap for the dashboard sidecar of Grafana's chart.
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}

# These apply to every pod of Opgate, and all but the first three to NATS too.
serviceAccountName: ""
podAnnotations: {}
podLabels: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
# Replicas are spread over these node labels, where there is room. Add topology.kubernetes.io/zone if nodes have it.
spreadOver: [kubernetes.io/hostname]
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
