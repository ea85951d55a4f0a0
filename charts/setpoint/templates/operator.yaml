{{- if and .Release.IsInstall (not .Values.image) }}
{{- fail "No images are published. Build and push them from the Dockerfile, then --set image=... (and engineImage and cudaImage, for the bundled engine). See docs/operations.md." }}
{{- end }}
{{- $image := .Values.image | default "setpoint:0.2.0" }}
{{- /* With --reuse-values, a release from an older chart has none of the newer values. */ -}}
{{- $workers := .Values.searchWorkers | default 1 | int }}
{{- $limit := dict "limits" (dict "memory" (printf "%dMi" (add 768 (mul 256 $workers)))) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-operator
  namespace: {{ .Release.Namespace }}
spec:
  replicas: {{ dig "replicas" 1 .Values.AsMap }}
  # Two versions never run at once. Serving goes on in between.
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: setpoint-operator
      app.kubernetes.io/instance: {{ .Release.Name }}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: setpoint-operator
        app.kubernetes.io/instance: {{ .Release.Name }}
    spec:
      serviceAccountName: {{ .Release.Name }}-operator
      enableServiceLinks: false
      {{- range $name, $value := pick .Values.AsMap "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
      {{- with $value }}
      {{ $name }}:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      # The image names its user, so that OpenShift may assign another.
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: operator
          image: {{ $image | quote }}
          command: [setpoint]
          args:
            - operator
            - --host=0.0.0.0
            - --port=8080
            - {{ printf "--engine-image=%s" .Values.engineImage | quote }}
            - {{ printf "--gateway-image=%s" $image | quote }}
            {{- with .Values.cudaImage }}
            - {{ printf "--cuda-image=%s" . | quote }}
            {{- end }}
            - --own-namespace={{ .Release.Namespace }}
            - --lease={{ .Release.Name }}-operator
            - --search-workers={{ $workers }}
            {{- range .Values.namespaces }}
            - --namespace={{ . }}
            {{- end }}
            {{- range (.Values.monitoring).namespaces }}
            - --scraper-namespace={{ . }}
            {{- end }}
          env:
            - name: SETPOINT_POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          ports:
            - {name: http, containerPort: 8080}
          startupProbe:
            httpGet: {path: /health, port: 8080}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /health, port: 8080}
            timeoutSeconds: 5
          resources:
            {{- toYaml (merge (deepCopy (.Values.resources | default dict)) $limit) | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: scratch, mountPath: /scratch}
      volumes:
        - {name: scratch, emptyDir: {}}
