profile: smollm2-135m-cpu.json
slo: {timeToFirstToken: 5s, interTokenLatency: 200ms}
traffic:
  prompt: [[0.85, 30, 200], [0.15, 600, 1200]]
  output: [[1.0, 20, 120]]
reality: {tile: 8, noise: 0.1, drift: 0.05}
