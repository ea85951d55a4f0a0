# The most replicas allowed falls below the count that was saved.
profile: llama2-70b-8xh100
traffic: {prompt: [[1.0, 200, 1200]], output: [[1.0, 20, 100]]}
spec: {slo: {timeToFirstToken: 2s}, replicas: 6, tuning: {mode: Disabled}, autoscaling: {maxReplicas: 8}}
seconds: 60
rate: [[0, 4]]
edits: [{at: 20, spec: {autoscaling: {maxReplicas: 2}}}]
