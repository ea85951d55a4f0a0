# Two engines are ready and four are loading, for a load that four can serve.
profile: llama2-70b-8xh100
traffic: {prompt: [[1.0, 200, 1200]], output: [[1.0, 20, 100]]}
spec: {slo: {timeToFirstToken: 2s}, replicas: 2}
seconds: 420
rate: [[0, 38]]
startSeconds: 600
edits: [{at: 10, spec: {replicas: 6}}]
