# A vLLM as it is often run by hand. `setpoint import` turns it into an LLMDeployment.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: qwen
spec:
  replicas: 2
  selector:
    matchLabels: {app: qwen}
  template:
    metadata:
      labels: {app: qwen}
    spec:
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.32.0
          args: [Qwen/Qwen3-8B, --max-model-len=16K, --max-num-seqs=96, --reasoning-parser=qwen3]
          resources:
            limits: {nvidia.com/gpu: 1, memory: 32Gi}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
