# Runs as it is with `setpoint up examples/chat.yaml` or `kubectl apply -f examples/chat.yaml`.
apiVersion: setpoint.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: chat
spec:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  slo:
    timeToFirstToken: 3s
    interTokenLatency: 300ms
  resources:
    requests:
      cpu: 2
    limits:
      memory: 4Gi
