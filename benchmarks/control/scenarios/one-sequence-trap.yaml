# Only one sequence meets the target, and it can't keep up once the load has risen.
profile: llama2-70b-8xh100
traffic: {prompt: [[1.0, 300, 2000]], output: [[1.0, 4, 16]]}
spec: {slo: {interTokenLatency: 50ms}}
seconds: 1800
rate: [[0, 1.6], [900, 1.6], [901, 3.5]]
