# `setpoint probe` measures these alternatives on a copy of the live traffic, and ranks them by cost.
apiVersion: setpoint.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: alternatives
spec:
  model: HuggingFaceTB/SmolLM2-360M-Instruct
  slo:
    timeToFirstToken: 3s
    interTokenLatency: 250ms
  pricePerHour: 0.1
  tuning:
    alternatives:
      - {name: int8, engine: {quantization: int8}}
      - {name: int4, engine: {quantization: int4}}
