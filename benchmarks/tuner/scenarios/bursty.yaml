profile: llama2-70b-8xa100
slo: {timeToFirstToken: 2.5s, interTokenLatency: 150ms}
traffic:
  prompt: [[1.0, 100, 800]]
  output: [[0.6, 20, 60], [0.3, 100, 250], [0.1, 400, 600]]
  burstiness: 3
reality: {tile: 32, noise: 0.06, drift: 0.02}
