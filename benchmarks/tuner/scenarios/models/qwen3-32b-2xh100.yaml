profile: qwen3-32b-2xh100
slo: {timeToFirstToken: 2s}
traffic:
  prompt: [[0.7, 100, 1200], [0.3, 1200, 4000]]
  output: [[0.5, 30, 120], [0.5, 200, 450]]
