{{/* Keys are made in the cluster, so that two renders are equal. */}}

{{- define "afterpod.makesKey" -}}
{{ if and (include "afterpod.hasOwnRights" .) (not .Values.sharedKey.existingSecret) }}{{ include "afterpod.listens" . }}{{ end }}
{{- end }}

{{/* The CA by which the front and the archiver know each other, and by default clients know the front. */}}
{{- define "afterpod.caSecret" -}}
{{ include "afterpod.name" . }}-{{ if .Values.serve.tls.existingSecret }}front-ca{{ else }}api-tls{{ end }}
{{- end }}

{{- define "afterpod.apiHosts" -}}
{{ prepend .Values.serve.tls.hosts (printf "%s-api.%s.svc" (include "afterpod.name" .) .Release.Namespace) | join "," }}
{{- end }}

{{/* The init container that fills the volumes `key` and `tls`, if any. (list $ VALUES HAS_KEY HAS_TLS) */}}
{{- define "afterpod.keysContainer" -}}
{{- $ := first . }}{{ $key := and (index . 2) (include "afterpod.makesKey" $) }}{{ $tls := index . 3 }}
{{- if or $key $tls -}}
- name: keys
  args:
    - keys
    {{- if $key }}
    - --key-secret={{ include "afterpod.secret" $ }}
    {{- end }}
    {{- if $tls }}
    - --ca-secret={{ include "afterpod.caSecret" $ }}
    {{- range include "afterpod.apiHosts" $ | splitList "," }}
    - {{ printf "--host=%s" . | quote }}
    {{- end }}
    {{- end }}
  {{- include "afterpod.image" $ | nindent 2 }}
  securityContext:
    {{- include "afterpod.confined" $ | nindent 4 }}
  resources: {{- toYaml (index . 1).resources | nindent 4 }}
  terminationMessagePolicy: FallbackToLogsOnError
  volumeMounts:
    {{- if $key }}
    - {name: key, mountPath: /etc/afterpod-key}
    {{- end }}
    {{- if $tls }}
    - {name: tls, mountPath: /etc/afterpod-tls}
    {{- end }}
{{- end }}
{{- end }}
