# A namespace and a deployment for each tenant, each tuned on its own traffic: kubectl apply -k examples/per-tenant
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [search, support]
