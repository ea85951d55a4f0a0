# Flux installs the operator, then the deployments, and waits until they are Ready.
# Put in your own repository and images.
apiVersion: source.toolkit.fluxcd.io/v1
kind: GitRepository
metadata:
  name: setpoint
  namespace: flux-system
spec:
  url: https://git.example.com/platform/setpoint.git
  ref: {branch: main}
  interval: 5m
---
apiVersion: helm.toolkit.fluxcd.io/v2
kind: HelmRelease
metadata:
  name: setpoint
  namespace: flux-system
spec:
  interval: 30m
  releaseName: setpoint
  targetNamespace: setpoint
  install: {createNamespace: true}
  chart:
    spec:
      chart: ./charts/setpoint
      reconcileStrategy: Revision
      sourceRef: {kind: GitRepository, name: setpoint}
  values:
    image: registry.example.com/setpoint:0.2.0
    engineImage: registry.example.com/setpoint-engine:0.2.0
    cudaImage: registry.example.com/setpoint-engine-cuda:0.2.0
---
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata:
  name: models
  namespace: flux-system
spec:
  sourceRef: {kind: GitRepository, name: setpoint}
  path: ./examples/per-tenant
  interval: 10m
  retryInterval: 1m  # the first try may come before the CRD
  prune: true
  wait: true
  timeout: 20m
