profile: llama2-70b-8xh100
slo: {timeToFirstToken: 3s, interTokenLatency: 150ms}
engine: {maxNumSeqs: 1, maxNumBatchedTokens: 128}
traffic:
  prompt: [[1.0, 300, 2000]]
  output: [[1.0, 20, 120]]
reality: {tile: 1, noise: 0.03, drift: 0.01}
