# Build both images from the Dockerfile, and push them where your cluster can pull them.
# The operator and the gateways:
image: setpoint:0.1.0
# The engines:
engineImage: setpoint-engine:0.1.0

crd:
  # Turn off if you apply crds/ yourself. Uninstalling the chart never deletes the CRD.
  install: true

# For the operator's pod.
resources:
  requests:
    cpu: 100m
    memory: 256Mi
  limits:
    memory: 1Gi
