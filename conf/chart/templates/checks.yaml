{{- /* Values that the schema allows one by one, but that are invalid together. */ -}}
{{- $storage := .Values.storage -}}
{{- if and (eq .Values.shape "per-node") (ne .Values.logs "node-reader") -}}
{{- fail "shape=per-node needs logs=node-reader" -}}
{{- end -}}
{{- if and $storage.shared (or (ne .Values.shape "per-node") (ne $storage.type "claim")) -}}
{{- fail "storage.shared needs shape=per-node and storage.type=claim" -}}
{{- end -}}
{{- if and (eq $storage.type "hostPath") (not $storage.node) -}}
{{- fail "storage.type=hostPath needs storage.node, or the archiver could move away from its files" -}}
{{- end -}}
{{- if and .Values.nodes.holdDockerFiles (not .Values.nodes.dockerFolder) -}}
{{- fail "nodes.holdDockerFiles needs nodes.dockerFolder" -}}
{{- end -}}
{{- if and (not .Values.serviceAccount.create) (not .Values.serviceAccount.name) -}}
{{- fail "serviceAccount.create=false needs serviceAccount.name" -}}
{{- end -}}
{{- $serve := .Values.serve -}}
{{- if and (eq (toString $serve.apiService.enabled) "true") (not (include "afterpod.serves" .)) -}}
{{- fail "serve.apiService.enabled needs serve.enabled" -}}
{{- end -}}
{{- if and (.Values.ingress).host (not (include "afterpod.hasFront" .)) -}}
{{- fail "ingress.host needs serve.enabled and rbac.create, and with serviceAccount.create=false another account for the nodes in serviceAccount.nodeName" -}}
{{- end -}}
{{- if and (include "afterpod.hasApiService" .) $serve.tls.existingSecret (not (or $serve.tls.caBundle $serve.apiService.annotations)) -}}
{{- fail "with serve.tls.existingSecret, the APIService needs serve.tls.caBundle, or serve.apiService.annotations that have it injected" -}}
{{- end -}}
