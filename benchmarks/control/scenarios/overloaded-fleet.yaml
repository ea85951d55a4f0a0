# Twenty replicas shed a third of their load, and one of them gets a good trial.
profile: llama2-70b-8xh100
traffic: {prompt: [[1.0, 200, 1200]], output: [[1.0, 20, 100]]}
spec: {slo: {timeToFirstToken: 2s}, replicas: 20, engine: {maxNumSeqs: 4}, gateway: {shedding: Always}}
seconds: 300
rate: [[0, 54]]
