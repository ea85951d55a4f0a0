# Build the images from the Dockerfile, and push them where your cluster can pull them.
# The operator and the gateways. A first install must set it.
image: ""
# The engines, without and with GPUs. Running engines take up a new one only with their next roll.
engineImage: setpoint-engine:0.2.0
cudaImage: setpoint-engine-cuda:0.2.0

crd:
  # Turn off if you apply crds/ yourself. Uninstalling the chart never deletes the CRD.
  install: true

# The namespaces to serve, each with a Role. With none, all of them, with a ClusterRole.
namespaces: []

# One operator pod leads. Others wait on its Lease, and take over within 30 s.
replicas: 1

# Processes that search for knobs, shared by all deployments.
searchWorkers: 1

# For the operator's pods. Unless set, the memory limit is 768Mi, and 256Mi more for each search worker.
resources:
  requests:
    cpu: 100m
    memory: 256Mi
imagePullSecrets: []
nodeSelector: {}
tolerations: []
affinity: {}

monitoring:
  # Where Prometheus runs. Engines' NetworkPolicies admit these namespaces.
  namespaces: [monitoring]
  # These two need the Prometheus Operator's CRDs.
  podMonitor: false
  alerts: false
  # Where your copy of this page can be read. Each alert links to its section there.
  runbook: docs/runbook.md
  # A ConfigMap that Grafana's sidecar loads.
  dashboard: false
  # For the three above, to match your Prometheus's selectors.
  labels: {}
