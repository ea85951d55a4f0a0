# One deployment for two tenants. These keys are for trying it out: keep real ones out of Git.
apiVersion: setpoint.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: shared
spec:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  slo:
    timeToFirstToken: 3s
  gateway:
    replicas: 2
  tenants:
    - name: search
      keySecretRef: {name: shared-keys, key: search}
      weight: 2
      tokensPerMinute: 60000
      maxConcurrentRequests: 32
    - name: evals
      keySecretRef: {name: shared-keys, key: evals}
      priorityClass: batch
  resources:
    limits:
      memory: 4Gi
---
apiVersion: v1
kind: Secret
metadata:
  name: shared-keys
stringData:
  search: example-search-key
  evals: example-evals-key
