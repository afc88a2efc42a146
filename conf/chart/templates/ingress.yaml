{{- if (.Values.ingress).host -}}
{{- $ingress := .Values.ingress -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "afterpod.metadata" (list . "front" "-page") | nindent 2 }}
spec:
  selector:
    {{- include "afterpod.selector" (list . "front") | nindent 4 }}
  ports:
    - {name: http, port: 80, targetPort: page}
{{- if dig "create" true $ingress }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "afterpod.metadata" (list . "front" "") | nindent 2 }}
  {{- with $ingress.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  tls:
    - hosts: [{{ quote $ingress.host }}]
      {{- with $ingress.tlsSecret }}
      secretName: {{ quote . }}
      {{- end }}
  rules:
    - host: {{ quote $ingress.host }}
      http:
        paths:
          - path: {{ $ingress.path | default "/" }}
            pathType: Prefix
            backend:
              service: {name: {{ include "afterpod.name" . }}-page, port: {name: http}}
{{- end }}
{{- end }}
