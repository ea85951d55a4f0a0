# One sequence and a tiny budget, for clients that send again as soon as they have an answer.
profile: ../../tuner/scenarios/smollm2-135m-cpu.json
traffic: {prompt: [[1.0, 32, 256]], output: [[0.6, 20, 60], [0.3, 100, 250], [0.1, 400, 400]], clients: 13}
spec: {slo: {latency: 25s}, engine: {maxNumSeqs: 1, maxNumBatchedTokens: 80}}
seconds: 600
