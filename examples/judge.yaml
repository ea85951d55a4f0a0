# A judging job: long prompts, short answers and a fixed concurrency. Between runs it costs nothing.
apiVersion: setpoint.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: judge
spec:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  slo:
    latency: 2m  # loose, so that the tuner goes for throughput
  autoscaling:
    minReplicas: 0
    maxReplicas: 2
    scaleToZeroAfter: 10m
  resources:
    limits:
      memory: 4Gi
