{{- $monitoring := .Values.monitoring | default dict }}
{{- $labels := merge (dict "app.kubernetes.io/instance" .Release.Name) ($monitoring.labels | default dict) }}
{{- if $monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}-operator
  namespace: {{ .Release.Namespace }}
  labels:
    {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: setpoint-operator
      app.kubernetes.io/instance: {{ .Release.Name }}
  podMetricsEndpoints:
    - port: http
      # A deployment's series keep their own namespace, not the operator's.
      honorLabels: true
{{- range $component, $port := dict "engine" "http" "gateway" "metrics" }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $.Release.Name }}-{{ $component }}s
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- toYaml $labels | nindent 4 }}
spec:
  namespaceSelector:
    {{- toYaml (empty $.Values.namespaces | ternary (dict "any" true) (dict "matchNames" $.Values.namespaces)) | nindent 4 }}
  selector:
    matchLabels:
      app.kubernetes.io/component: {{ $component }}
    matchExpressions:
      - {key: setpoint.dev/deployment, operator: Exists}
  podMetricsEndpoints:
    - port: {{ $port }}
      relabelings:
        - sourceLabels: [__meta_kubernetes_pod_label_setpoint_dev_deployment]
          targetLabel: deployment
      # An LLMGateway's series go to the deployments that they are about.
      metricRelabelings:
        - sourceLabels: [pool]
          regex: (.+)
          targetLabel: deployment
{{- end }}
{{- end }}
{{- if $monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- toYaml $labels | nindent 4 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace "docs/runbook.md" ($monitoring.runbook | default "docs/runbook.md") | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  namespace: {{ .Release.Namespace }}
  labels:
    {{- toYaml (merge (dict) $labels (dict "grafana_dashboard" "1")) | nindent 4 }}
data:
  setpoint.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
