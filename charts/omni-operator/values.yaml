image:
  # The registry, with any path, that `make images REGISTRY=` pushed to. It applies to both images.
  registry: ""
  repository: omni-operator
  # Default: the chart's appVersion. A digest may follow, as in `0.1.0@sha256:...`.
  tag: ""
  pullPolicy: IfNotPresent

# For pipelines that set no `spec.image`. A change restarts nothing: each takes it up with its next revision.
workerImage:
  repository: omni-worker
  tag: ""

# Whole image names by `spec.engineVersion`, as in `v0.32: registry.example.com/ml/omni-worker:next`. A version
# that is not here gets the image above: as it is for v0.30, and with `-v0.32` after the tag for v0.32.
workerImages: {}

# For the operator's pods and every pipeline's, as `- name: NAME`. Each namespace needs its own copy.
imagePullSecrets: []

# Empty: every namespace. Otherwise the operator has rights in these alone, and they must exist.
watchNamespaces: []

crds:
  # Turn this off if you apply crds/ yourself, or for a second release in one cluster.
  install: true

# The class of stage pods that name none. Being above the default of 0 lets them, not a waiting pod, take the
# GPUs that their placeholder frees. It never preempts.
priorityClass:
  create: true
  value: 1
  # Default: `<release>-pipelines-<value>`. With `create: false`, an existing class, or none if empty.
  name: ""

pipelines:
  # Run stage pods as user and group 1000. Turn this off on OpenShift, which assigns ids itself.
  setUserIds: true

rbac:
  # Let the built-in view, edit and admin roles cover pipelines.
  aggregate: true

# The operator's own pods. One holds the Lease and works; the others stand by.
replicas: 2
# How many pipelines are reconciled at once. Default: the operator's.
concurrency: null
resources:
  requests:
    cpu: 100m
    memory: 256Mi
  limits:
    memory: 1Gi
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile:
    type: RuntimeDefault
priorityClassName: ""
podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}

# Serves custom.metrics.k8s.io, so that `autoscaling` needs no Prometheus. It stands by if the cluster has
# another provider. Its pods share the settings above, apart from `replicas` and `resources`.
metricsApi:
  enabled: false
  # While no replica answers, autoscalers hold their counts and no namespace can finish deleting.
  replicas: 2
  resources:
    requests:
      cpu: 20m
      memory: 128Mi
    limits:
      memory: 512Mi

monitoring:
  # These two need the Prometheus Operator's CRDs. `labels` are what your Prometheus selects them by.
  podMonitors:
    enabled: false
    labels: {}
    interval: 15s
  alerts:
    enabled: false
    labels: {}
    # Alerts to leave out, by name.
    disabled: []
  # A ConfigMap, with the label that Grafana's sidecar looks for.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"
