# Three replicas for a load that one could serve, so that one can be lent to a probe.
profile: llama2-70b-8xa100
traffic: {prompt: [[1.0, 100, 300]], output: [[1.0, 4, 12]]}
spec: {slo: {timeToFirstToken: 1s}, replicas: 3, tuning: {mode: Disabled, probes: Spare}}
seconds: 3600
rate: [[0, 8]]
