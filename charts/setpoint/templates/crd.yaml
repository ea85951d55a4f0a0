{{- /* A template, because Helm never upgrades what is in a chart's crds/ folder. */ -}}
{{- if .Values.crd.install }}
{{ .Files.Get "files/llmdeployments.yaml" }}
---
{{ .Files.Get "files/llmgateways.yaml" }}
---
{{ .Files.Get "files/llmtuners.yaml" }}
{{- end }}
