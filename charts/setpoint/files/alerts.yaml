groups:
  - name: setpoint
    rules:
      - alert: SetpointOperatorDown
        expr: absent(setpoint_operator_leader == 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No Setpoint operator leads. Serving goes on, but nothing is applied, scaled, woken or tuned.
      - alert: SetpointOperatorBehind
        expr: |
          sum(rate(setpoint_operator_pass_lateness_seconds_bucket{le=~"2|2.0"}[5m]))
            / sum(rate(setpoint_operator_pass_lateness_seconds_count[5m])) < 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over a tenth of the operator's passes are more than an interval late. Give it more CPU.
      - alert: SetpointStalled
        expr: max by (namespace, deployment) (setpoint_deployment_condition{condition="Stalled"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.deployment }} is stalled. Its status names the cause."
      - alert: SetpointNoEngine
        expr: |
          max by (namespace, deployment) (setpoint_deployment_ready_replicas) == 0
            and max by (namespace, deployment) (setpoint_deployment_replicas) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.deployment }} has engines, but none is ready."
      - alert: SetpointSLOMissed
        expr: max by (namespace, deployment) (setpoint_deployment_condition{condition="SLOMet"}) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.deployment }} misses its SLO. It may need more replicas."
      - alert: SetpointRequestsLost
        expr: |
          sum by (namespace, deployment) (rate(setpoint_gateway_requests_total{ending=~"failed|shed"}[5m]))
            / sum by (namespace, deployment) (rate(setpoint_gateway_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.deployment }} fails or sheds over 5% of its requests."
      - alert: SetpointTenantLockedOut
        expr: max by (namespace, deployment) (setpoint_deployment_locked_out_tenants) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.deployment }} has a tenant with no usable key."
