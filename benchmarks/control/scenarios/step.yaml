# A step that four replicas serve, with slow starts and no shedding.
profile: llama2-70b-8xh100
traffic: {prompt: [[1.0, 200, 1200]], output: [[1.0, 20, 100]]}
spec:
  slo: {timeToFirstToken: 2s}
  replicas: 2
  tuning: {mode: Disabled}
  gateway: {shedding: Never}
  autoscaling: {maxReplicas: 20}
seconds: 1800
rate: [[0, 14], [300, 14], [301, 34]]
startSeconds: 300
