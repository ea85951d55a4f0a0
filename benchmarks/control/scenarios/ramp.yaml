# Knobs are tuned at a light load, which then grows twelvefold while engines take five minutes to start.
profile: llama2-70b-8xh100
traffic: {prompt: [[1.0, 200, 1200]], output: [[1.0, 20, 100]]}
spec: {slo: {timeToFirstToken: 2s, interTokenLatency: 100ms}, autoscaling: {maxReplicas: 12}}
seconds: 1800
rate: [[0, 2], [400, 2], [1700, 24]]
startSeconds: 300
