# For `promtool test rules`. In each test, the deployment "bad" must alert and "good" must not.
rule_files: [alerts.yaml]
tests:
  - name: a leader that goes away
    interval: 1m
    input_series:
      - {series: 'setpoint_operator_leader{pod="a"}', values: 1x10 stale}
      - {series: 'setpoint_operator_leader{pod="b"}', values: 0x30}
    alert_rule_test:
      - {alertname: SetpointOperatorDown, eval_time: 14m}
      - alertname: SetpointOperatorDown
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: No Setpoint operator leads. Serving goes on, but nothing is applied, scaled, woken or tuned.

  - name: passes that fall behind
    interval: 1m
    input_series:
      - {series: 'setpoint_operator_pass_lateness_seconds_bucket{le="2.0"}', values: 0+100x20 2050+50x20}
      - {series: setpoint_operator_pass_lateness_seconds_count, values: 0+100x41}
    alert_rule_test:
      - {alertname: SetpointOperatorBehind, eval_time: 20m}
      - alertname: SetpointOperatorBehind
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Over a tenth of the operator's passes are more than an interval late. Give it more CPU.

  - name: conditions, where unknown is not a miss
    interval: 1m
    input_series:
      - {series: 'setpoint_deployment_condition{namespace="a", deployment="bad", condition="Stalled"}', values: 1x20}
      - {series: 'setpoint_deployment_condition{namespace="a", deployment="good", condition="Stalled"}', values: 0x20}
      - {series: 'setpoint_deployment_condition{namespace="a", deployment="bad", condition="SLOMet"}', values: 0x20}
      - {series: 'setpoint_deployment_condition{namespace="a", deployment="good", condition="SLOMet"}', values: -1x20}
      - {series: 'setpoint_deployment_locked_out_tenants{namespace="a", deployment="bad"}', values: 1x20}
      - {series: 'setpoint_deployment_locked_out_tenants{namespace="a", deployment="good"}', values: 0x20}
    alert_rule_test:
      - alertname: SetpointStalled
        eval_time: 6m
        exp_alerts:
          - exp_labels: &warning {severity: warning, namespace: a, deployment: bad}
            exp_annotations: {summary: a/bad is stalled. Its status names the cause.}
      - {alertname: SetpointSLOMissed, eval_time: 10m}
      - alertname: SetpointSLOMissed
        eval_time: 16m
        exp_alerts:
          - exp_labels: *warning
            exp_annotations: {summary: a/bad misses its SLO. It may need more replicas.}
      - alertname: SetpointTenantLockedOut
        eval_time: 6m
        exp_alerts:
          - exp_labels: *warning
            exp_annotations: {summary: a/bad has a tenant with no usable key.}

  - name: a store that one gateway can't reach
    interval: 1m
    input_series:
      - {series: 'setpoint_gateway_store_up{namespace="a", deployment="bad", pod="1"}', values: 1x20}
      - {series: 'setpoint_gateway_store_up{namespace="a", deployment="bad", pod="2"}', values: 0x20}
      - {series: 'setpoint_gateway_store_up{namespace="a", deployment="good"}', values: 1 0 0 1x20}
    alert_rule_test:
      - alertname: SetpointStoreDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: *warning
            exp_annotations: {summary: a/bad can't write usage to its store.}

  - name: no engine, where scaled to zero is not a fault
    interval: 1m
    input_series:
      - {series: 'setpoint_deployment_replicas{namespace="a", deployment="bad"}', values: 2x20}
      - {series: 'setpoint_deployment_ready_replicas{namespace="a", deployment="bad"}', values: 0x20}
      - {series: 'setpoint_deployment_replicas{namespace="a", deployment="good"}', values: 0x20}
      - {series: 'setpoint_deployment_ready_replicas{namespace="a", deployment="good"}', values: 0x20}
    alert_rule_test:
      - alertname: SetpointNoEngine
        eval_time: 16m
        exp_alerts:
          - exp_labels: &critical {severity: critical, namespace: a, deployment: bad}
            exp_annotations: {summary: "a/bad has engines, but none is ready."}

  - name: lost requests, where a tenant's own quota is not a loss
    interval: 1m
    input_series:
      - {series: 'setpoint_gateway_requests_total{namespace="a", deployment="bad", ending="ok"}', values: 0+90x20}
      - {series: 'setpoint_gateway_requests_total{namespace="a", deployment="bad", ending="shed"}', values: 0+10x20}
      - {series: 'setpoint_gateway_requests_total{namespace="a", deployment="good", ending="failed"}', values: 0+1x20}
      - {series: 'setpoint_gateway_requests_total{namespace="a", deployment="good", ending="limited"}', values: 0+90x20}
    alert_rule_test:
      - alertname: SetpointRequestsLost
        eval_time: 10m
        exp_alerts:
          - exp_labels: *critical
            exp_annotations: {summary: a/bad fails or sheds over 5% of its requests.}

  - name: a dead gateway, and engines that restart, where restarts of long ago are no fault
    interval: 1m
    input_series:
      - {series: 'setpoint_deployment_ready_gateways{namespace="a", deployment="bad"}', values: 1x5 0x55}
      - {series: 'setpoint_deployment_ready_gateways{namespace="a", deployment="good"}', values: 1x5 0 1x54}
      - {series: 'setpoint_deployment_engine_restarts{namespace="a", deployment="bad"}', values: 0x5 1x55}
      - {series: 'setpoint_deployment_engine_restarts{namespace="a", deployment="good"}', values: 7x60}
    alert_rule_test:
      - alertname: SetpointNoGateway
        eval_time: 10m
        exp_alerts:
          - exp_labels: *critical
            exp_annotations: {summary: "a/bad has no ready gateway, so no request reaches it."}
      - alertname: SetpointEnginesRestarting
        eval_time: 10m
        exp_alerts:
          - exp_labels: *warning
            exp_annotations: {summary: An engine of a/bad crashed or hung. Its status names the cause.}
      - {alertname: SetpointEnginesRestarting, eval_time: 50m}
