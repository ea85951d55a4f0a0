profile: llama2-70b-8xh100
slo: {timeToFirstToken: 6s, interTokenLatency: 300ms}
engine: {gpuMemoryUtilization: 0.3}
traffic:
  prompt: [[0.8, 4000, 10000], [0.2, 12000, 20000]]
  output: [[1.0, 150, 450]]
reality: {tile: 64, noise: 0.06, drift: 0.03}
