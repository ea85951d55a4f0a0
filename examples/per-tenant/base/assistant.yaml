apiVersion: setpoint.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: assistant
spec:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  slo:
    timeToFirstToken: 3s
  resources:
    limits:
      memory: 4Gi
