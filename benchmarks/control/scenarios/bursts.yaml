# Bursty traffic, with engines that take five minutes to start.
profile: llama2-70b-8xh100
traffic: {prompt: [[1.0, 200, 1200]], output: [[1.0, 20, 100]], burstiness: 3}
spec: {slo: {timeToFirstToken: 2s}, replicas: 2, tuning: {mode: Disabled}, autoscaling: {maxReplicas: 12}}
seconds: 3600
rate:
  - [300, 8]
  - [310, 24]
  - [380, 24]
  - [390, 8]
  - [720, 8]
  - [730, 24]
  - [800, 24]
  - [810, 8]
  - [1140, 8]
  - [1150, 24]
  - [1220, 24]
  - [1230, 8]
  - [1560, 8]
  - [1570, 24]
  - [1640, 24]
  - [1650, 8]
  - [1980, 8]
  - [1990, 24]
  - [2060, 24]
  - [2070, 8]
  - [2400, 8]
  - [2410, 24]
  - [2480, 24]
  - [2490, 8]
  - [2820, 8]
  - [2830, 24]
  - [2900, 24]
  - [2910, 8]
  - [3240, 8]
  - [3250, 24]
  - [3320, 24]
  - [3330, 8]
startSeconds: 300
