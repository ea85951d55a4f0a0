# Near capacity, the gateway diverts what a slower revision has no room for.
profile: llama2-70b-8xh100
traffic: {prompt: [[1.0, 200, 1200]], output: [[1.0, 20, 100]]}
spec: {slo: {timeToFirstToken: 2s}, replicas: 10, tuning: {mode: Disabled}, rollout: {canary: {percent: 10}}}
seconds: 400
rate: [[0, 100]]
edits: [{at: 70, spec: {pod: {image: new}}, slower: 1.3}]
