profile: llama2-70b-8xh100
slo: {timeToFirstToken: 2s}
traffic:
  prompt: [[1.0, 200, 1200]]
  output: [[0.7, 10, 40], [0.3, 80, 200]]
  burstiness: 2
reality: {tile: 64, noise: 0.06, drift: 0.03}
