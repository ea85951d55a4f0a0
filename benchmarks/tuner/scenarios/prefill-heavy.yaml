profile: llama2-70b-8xh100
slo: {timeToFirstToken: 1s, interTokenLatency: 300ms}
traffic:
  prompt: [[1.0, 2000, 6000]]
  output: [[1.0, 10, 60]]
reality: {tile: 128, noise: 0.04, drift: 0.03}
