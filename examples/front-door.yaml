# Two deployments behind one URL, for two tenants. These keys are for trying it out: keep real ones out of Git.
apiVersion: setpoint.dev/v1alpha1
kind: LLMGateway
metadata:
  name: front
spec:
  tenants:
    - name: search
      keySecretRef: {name: front-keys, key: search}
      tokensPerMinute: 60000
    - name: interns
      keySecretRef: {name: front-keys, key: interns}
      models: [chat]
---
apiVersion: setpoint.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: chat
spec:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  servedModelName: chat
  gateway: {ref: front}
  slo: {timeToFirstToken: 3s}
  rollout:
    canary: {percent: 10}
  resources:
    limits: {memory: 2Gi}
---
apiVersion: setpoint.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: drafts
spec:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  servedModelName: drafts
  gateway: {ref: front}
  autoscaling: {minReplicas: 0, maxReplicas: 1}
  resources:
    limits: {memory: 2Gi}
---
apiVersion: v1
kind: Secret
metadata:
  name: front-keys
stringData:
  search: example-search-key
  interns: example-interns-key
