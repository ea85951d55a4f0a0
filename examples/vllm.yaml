# A stock vLLM on one GPU, tuned live. `setpoint up` runs the vllm on PATH, and a cluster its official image.
apiVersion: setpoint.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: vllm
spec:
  model: Qwen/Qwen3-8B
  runtime: vllm
  slo:
    timeToFirstToken: 2s
    interTokenLatency: 60ms
  engine:
    maxModelLen: 16384
    extraArgs: [--reasoning-parser=qwen3]
  resources:
    limits: {nvidia.com/gpu: 1, memory: 32Gi}
  pod:
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
