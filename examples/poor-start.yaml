# One request at a time. Send it a few at once, and watch the tuner find better knobs.
apiVersion: setpoint.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: poor-start
spec:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  slo:
    timeToFirstToken: 2s
  engine:
    maxNumSeqs: 1
    maxNumBatchedTokens: 32
  tuning:
    bounds:
      maxNumSeqs: {min: 1, max: 128}
