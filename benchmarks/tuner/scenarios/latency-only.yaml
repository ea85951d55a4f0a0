profile: llama2-70b-8xa100
slo: {latency: 30s}
traffic:
  prompt: [[1.0, 100, 700]]
  output: [[0.7, 30, 100], [0.3, 120, 260]]
  burstiness: 1.5
reality: {tile: 16, noise: 0.08, drift: 0.04}
