# For `setpoint plan --gpu`, which fills in the hardware, the knobs and the replicas.
apiVersion: setpoint.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: qwen3-32b
spec:
  model: Qwen/Qwen3-32B
  runtime: vllm
  slo:
    timeToFirstToken: 2s
    interTokenLatency: 60ms
  engine:
    maxModelLen: 16384
