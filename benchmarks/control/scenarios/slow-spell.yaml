# A neighbour makes steps many times slower for a minute, on a load that one replica serves well.
profile: ../../tuner/scenarios/smollm2-135m-cpu.json
traffic: {prompt: [[0.9, 16, 96], [0.1, 500, 1000]], output: [[1.0, 16, 64]]}
spec: {slo: {timeToFirstToken: 12s, interTokenLatency: 200ms}}
seconds: 1100
rate: [[0, 1.2]]
spells: [{at: 500, seconds: 60, slower: 10}]
