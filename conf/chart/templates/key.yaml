{{- /* Only where the archiver may not make it. */ -}}
{{- if and (include "afterpod.listens" .) (not .Values.sharedKey.existingSecret) (not (include "afterpod.makesKey" .)) -}}
{{- $installed := lookup "v1" "Secret" .Release.Namespace (include "afterpod.secret" .) -}}
apiVersion: v1
kind: Secret
metadata:
  {{- include "afterpod.metadata" (list . "archiver" "-key") | nindent 2 }}
  annotations:
    # Keep the key, so that your own Fluent can still connect after a reinstall.
    helm.sh/resource-policy: keep
data:
  shared-key: {{ dig "data" "shared-key" (randAlphaNum 48 | b64enc) $installed | quote }}
{{- end }}
