{{/* The first four are not empty if so. (list $ SWITCH), where SWITCH is true, false or auto. */}}
{{- define "afterpod.isOn" -}}
{{- $isClusterWide := not (or (empty (include "afterpod.hasOwnRights" (first .))) (first .).Values.namespaces) -}}
{{- if ternary $isClusterWide (last .) (eq (toString (last .)) "auto") }}yes{{ end -}}
{{- end }}

{{- define "afterpod.serves" -}}
{{ include "afterpod.isOn" (list . .Values.serve.enabled) }}
{{- end }}

{{- define "afterpod.hasApiService" -}}
{{ and (include "afterpod.serves" .) (include "afterpod.isOn" (list . .Values.serve.apiService.enabled)) }}
{{- end }}

{{/* A front needs rights of its own. Without one, requests go straight to the archiver's pod. */}}
{{- define "afterpod.hasFront" -}}
{{ if include "afterpod.hasOwnRights" . }}{{ include "afterpod.serves" . }}{{ end }}
{{- end }}

{{- define "afterpod.pageUrl" -}}
{{ with (.Values.ingress).host }}https://{{ . }}{{ $.Values.ingress.path | default "" | trimSuffix "/" }}{{ end }}
{{- end }}

{{- define "afterpod.apiService" -}}
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata:
  name: v1.archive.afterpod
  labels: {app.kubernetes.io/name: afterpod}
  {{- with .Values.serve.apiService.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  group: archive.afterpod
  version: v1
  groupPriorityMinimum: 100
  versionPriority: 100
  service: {name: {{ include "afterpod.name" . }}-api, namespace: {{ quote .Release.Namespace }}, port: 443}
  {{- with and .Values.serve.tls.existingSecret .Values.serve.tls.caBundle }}
  caBundle: {{ b64enc . }}
  {{- end }}
{{- end }}

{{/* What the front and the server both tell clients. */}}
{{- define "afterpod.releaseFlags" -}}
- "--listen=[::]:{{ .Values.serve.port }}"
- --installed-as={{ .Release.Namespace }}/{{ .Release.Name }}
{{- if eq (include "afterpod.logsKeptOn" .) "nodes" }}
- --logs-on-nodes
{{- end }}
{{- with include "afterpod.pageUrl" . }}
- --page-url={{ . }}
{{- end }}
{{- end }}

{{/* `afterpod serve`, a second container of the archiver's pod, so that any volume can be shared. */}}
{{- define "afterpod.serveContainer" -}}
{{- $serve := .Values.serve -}}
- name: serve
  args:
    - serve
    {{- range ternary (list "/archive/cluster" "/archive/nodes") (list "/archive") .Values.storage.shared }}
    - --archive={{ . }}
    {{- end }}
    {{- include "afterpod.releaseFlags" . | nindent 4 }}
    - --tls-cert=/etc/afterpod-tls/tls.crt
    - --tls-key=/etc/afterpod-tls/tls.key
    {{- if include "afterpod.hasFront" . }}
    - --front-ca=/etc/afterpod-tls/ca.crt
    {{- end }}
    {{- with and (.Values.ingress).host .Values.ingress.sessionTime }}
    - --session-time={{ . }}
    {{- end }}
    {{- with .Values.clusterName }}
    - {{ printf "--cluster=%s" . | quote }}
    {{- end }}
    {{- if $serve.allClusters }}
    - --all-clusters
    {{- end }}
    {{- range $serve.inheritNamespaces }}
    - {{ printf "--inherit-namespace=%s" . | quote }}
    {{- end }}
    - --max-queries={{ int $serve.maxQueries }}
    - --max-query-cpu={{ $serve.maxQueryCpu }}
    - --max-query-memory={{ $serve.maxQueryMemory }}
  {{- include "afterpod.image" . | nindent 2 }}
  securityContext:
    {{- include "afterpod.confined" . | nindent 4 }}
  resources: {{- toYaml $serve.resources | nindent 4 }}
  terminationMessagePolicy: FallbackToLogsOnError
  {{- /* No readiness or startup probe: while either failed, logs could not reach the archiver. */}}
  livenessProbe:
    httpGet: {path: /healthz, port: api, scheme: HTTPS}
    initialDelaySeconds: 30
    periodSeconds: 20
    timeoutSeconds: 10
    failureThreshold: 6
  ports:
    - {name: api, containerPort: {{ $serve.port }}}
  volumeMounts:
    - {name: archive, mountPath: /archive, readOnly: true}
    - {name: tls, mountPath: /etc/afterpod-tls, readOnly: true}
    - {name: serve-tmp, mountPath: /tmp}
{{- end }}

{{- define "afterpod.frontValues" -}}
{{- $front := dict "replicas" 2 "priorityClassName" "system-cluster-critical" "resources" (dict "requests" (dict "cpu" "10m" "memory" "128Mi")) -}}
{{- range $key, $value := .Values.serve.front }}{{ $_ := set $front $key $value }}{{ end -}}
{{- range list "nodeSelector" "tolerations" }}{{ $_ := set $front . (get $front . | default (get $.Values.archiver .)) }}{{ end -}}
{{- toYaml $front -}}
{{- end }}
