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
    cacheClaimName: model-cache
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
    limits: {nvidia.com/gpu: 2, memory: 64Gi}
  # No spare GPUs are needed for a rollout.
  rollout: {maxSurge: 0, maxUnavailable: 1}
  pod:
    nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: model-cache
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 50Gi}
