{{/* `afterpod serve`, a second container of the archiver's pod, so that any volume can be shared. */}}

{{- define "afterpod.serveSecret" -}}
{{- .Values.serve.tls.existingSecret | default (printf "%s-api-tls" (include "afterpod.name" .)) -}}
{{- end }}

{{- define "afterpod.serveContainer" -}}
{{- $serve := .Values.serve -}}
- name: serve
  args:
    - serve
    {{- range ternary (list "/archive/cluster" "/archive/nodes") (list "/archive") .Values.storage.shared }}
    - --archive={{ . }}
    {{- end }}
    - "--listen=[::]:{{ $serve.port }}"
    - --tls-cert=/etc/afterpod-tls/tls.crt
    - --tls-key=/etc/afterpod-tls/tls.key
    - --installed-as={{ .Release.Namespace }}/{{ .Release.Name }}
    {{- with .Values.clusterName }}
    - {{ printf "--cluster=%s" . | quote }}
    {{- end }}
    {{- if eq (include "afterpod.logsKeptOn" .) "nodes" }}
    - --logs-on-nodes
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
    - {name: serve-tls, mountPath: /etc/afterpod-tls, readOnly: true}
    - {name: serve-tmp, mountPath: /tmp}
{{- end }}
