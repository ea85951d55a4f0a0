profile: llama2-70b-8xh100
slo: {timeToFirstToken: 2s, interTokenLatency: 120ms}
traffic:
  prompt: [[0.7, 100, 1200], [0.3, 1200, 4000]]
  output: [[0.5, 30, 120], [0.5, 200, 450]]
reality: {tile: 64, noise: 0.06, drift: 0.03}
