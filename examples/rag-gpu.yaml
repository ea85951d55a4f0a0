# Long prompts on two GPUs for each replica. It needs a cluster, and a Secret for the gated model:
#   kubectl create secret generic hub --from-literal=token=...
apiVersion: setpoint.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: rag-gpu
spec:
  model: meta-llama/Llama-3.1-8B-Instruct
  source:
    revision: main
    tokenSecretRef: {name: hub, key: token}
  slo:
    timeToFirstToken: 2s
    interTokenLatency: 80ms
  engine:
    maxModelLen: 32768
    maxNumBatchedTokens: 8192
    chunkSize: 2048
    tensorParallelSize: 2
  autoscaling: {minReplicas: 2, maxReplicas: 6}
  pricePerHour: 4
  resources:
    requests: {cpu: 4}
    limits: {nvidia.com/gpu: 2, memory: 64Gi}
  # No spare GPUs are needed for a rollout.
  rollout: {maxSurge: 0, maxUnavailable: 1}
  pod:
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
