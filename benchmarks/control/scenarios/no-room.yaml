# A peak asks for more engines than there is room for. Then comes a trickle, and then nothing.
profile: llama2-70b-8xh100
traffic: {prompt: [[1.0, 200, 1200]], output: [[1.0, 20, 100]]}
spec: {slo: {timeToFirstToken: 2s}, tuning: {mode: Disabled}, autoscaling: {minReplicas: 0, maxReplicas: 12}}
seconds: 2400
rate: [[0, 3], [200, 3], [201, 64], [320, 64], [321, 0.1], [900, 0.1], [901, 0]]
startSeconds: 60
room: 4
