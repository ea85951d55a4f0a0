# Argo CD installs the operator and the deployments. deploy/argocd adds their health check.
# Put in your own repository and images.
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: setpoint
  namespace: argocd
spec:
  project: default
  source:
    repoURL: https://git.example.com/platform/setpoint.git
    targetRevision: main
    path: charts/setpoint
    helm:
      valuesObject:
        image: registry.example.com/setpoint:0.2.0
        engineImage: registry.example.com/setpoint-engine:0.2.0
        cudaImage: registry.example.com/setpoint-engine-cuda:0.2.0
  destination: {server: "https://kubernetes.default.svc", namespace: setpoint}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true]
---
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: models
  namespace: argocd
spec:
  project: default
  source:
    repoURL: https://git.example.com/platform/setpoint.git
    targetRevision: main
    path: examples/per-tenant
  destination: {server: "https://kubernetes.default.svc"}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    retry: {limit: 10}  # the first try may come before the CRD
