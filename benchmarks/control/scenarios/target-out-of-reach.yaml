# Lengths like those of Azure's conversations. Long answers miss the target even alone.
profile: llama2-70b-8xh100
traffic:
  prompt: [[0.5, 200, 1020], [0.42, 1020, 1500], [0.08, 3000, 5000]]
  output: [[0.5, 20, 130], [0.15, 130, 380], [0.35, 380, 480]]
spec: {slo: {latency: 10s}, replicas: 2, autoscaling: {minReplicas: 2, maxReplicas: 16}}
seconds: 1500
rate: [[0, 3]]
startSeconds: 60
