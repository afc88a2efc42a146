{{- if .Values.networkPolicy.enabled -}}
{{- $policy := .Values.networkPolicy -}}
# Egress is left open, since no selector can name the API server.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "afterpod.metadata" (list . "archiver" "") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "afterpod.selector" (list .) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: {{ .Values.metrics.port }}}]
      {{- with $policy.scrapers }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- if include "afterpod.serves" . }}
    # From anywhere, since no selector can name the API server. Every request is authenticated.
    # By name, so that the old pods stay reachable while an upgrade changes the number.
    - ports: [{port: api}, {port: page}]
    {{- end }}
    {{- if include "afterpod.listens" . }}
    - ports: [{port: {{ .Values.archiver.port }}}]
      {{- if or $policy.senders (ne .Values.logs "forward") }}
      from:
        - podSelector:
            matchLabels:
              {{- include "afterpod.selector" (list .) | nindent 14 }}
        {{- with $policy.senders }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- end }}
    {{- end }}
{{- end }}
