groups:
  - name: setpoint
    rules:
      - alert: SetpointOperatorDown
        expr: absent(setpoint_operator_leader == 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No Setpoint operator leads. Serving goes on, but nothing is applied, scaled, woken or tuned.
          runbook_url: docs/runbook.md#setpointoperatordown
      - alert: SetpointOperatorBehind
        expr: |
          sum(rate(setpoint_operator_pass_lateness_seconds_bucket{le=~"2|2.0"}[5m]))
            / sum(rate(setpoint_operator_pass_lateness_seconds_count[5m])) < 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over a tenth of the operator's passes are more than an interval late. Give it more CPU.
          runbook_url: docs/runbook.md#setpointoperatorbehind
      - alert: SetpointStalled
        expr: max by (namespace, deployment) (setpoint_deployment_condition{condition="Stalled"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.deployment }} is stalled. Its status names the cause."
          runbook_url: docs/runbook.md#setpointstalled
      - alert: SetpointNoEngine
        expr: |
          max by (namespace, deployment) (setpoint_deployment_ready_replicas) == 0
            and max by (namespace, deployment) (setpoint_deployment_replicas) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.deployment }} has engines, but none is ready."
          runbook_url: docs/runbook.md#setpointnoengine
      - alert: SetpointNoGateway
        expr: max by (namespace, deployment) (setpoint_deployment_ready_gateways) == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.deployment }} has no ready gateway, so no request reaches it."
          runbook_url: docs/runbook.md#setpointnogateway
      - alert: SetpointEnginesRestarting
        expr: increase(max by (namespace, deployment) (setpoint_deployment_engine_restarts)[30m:1m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "An engine of {{ $labels.namespace }}/{{ $labels.deployment }} crashed or hung. Its status names the cause."
          runbook_url: docs/runbook.md#setpointenginesrestarting
      - alert: SetpointSLOMissed
        expr: max by (namespace, deployment) (setpoint_deployment_condition{condition="SLOMet"}) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.deployment }} misses its SLO. It may need more replicas."
          runbook_url: docs/runbook.md#setpointslomissed
      - alert: SetpointRequestsLost
        expr: |
          sum by (namespace, deployment) (rate(setpoint_gateway_requests_total{ending=~"failed|shed"}[5m]))
            / sum by (namespace, deployment) (rate(setpoint_gateway_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.deployment }} fails or sheds over 5% of its requests."
          runbook_url: docs/runbook.md#setpointrequestslost
      - alert: SetpointStoreDown
        expr: min by (namespace, deployment) (setpoint_gateway_store_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.deployment }} can't write usage to its store."
          runbook_url: docs/runbook.md#setpointstoredown
      - alert: SetpointTenantLockedOut
        expr: max by (namespace, deployment) (setpoint_deployment_locked_out_tenants) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.deployment }} has a tenant with no usable key."
          runbook_url: docs/runbook.md#setpointtenantlockedout
