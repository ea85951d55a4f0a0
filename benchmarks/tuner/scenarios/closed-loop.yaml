profile: llama2-70b-8xh100
slo: {interTokenLatency: 200ms}
traffic:
  prompt: [[1.0, 600, 1400]]
  output: [[1.0, 40, 160]]
  clients: 192
reality: {tile: 64, noise: 0.06, drift: 0.03}
