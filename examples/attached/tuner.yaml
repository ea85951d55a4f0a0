# For `setpoint up`, with the engines' SETPOINT_ADMIN_TOKEN. On a cluster, `setpoint attach FILE` writes one.
apiVersion: setpoint.dev/v1alpha1
kind: LLMTuner
metadata:
  name: qwen
spec:
  endpoints: [http://127.0.0.1:8001]  # one for each replica
  slo:
    timeToFirstToken: 2s
    interTokenLatency: 60ms
