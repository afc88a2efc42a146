{{- $watch := list "get" "list" "watch" -}}
{{- $rules := list (dict "apiGroups" (list "") "resources" (list "pods" "events") "verbs" $watch) (dict "apiGroups" (list "batch") "resources" (list "jobs") "verbs" $watch) -}}
{{- range $group, $resources := .Values.owners -}}
{{- if $resources -}}
{{- $rules = append $rules (dict "apiGroups" (list $group) "resources" $resources "verbs" (list "list" "watch")) -}}
{{- end -}}
{{- end -}}
{{- if eq .Values.logs "api" -}}
{{- $rules = append $rules (dict "apiGroups" (list "") "resources" (list "pods/log") "verbs" (list "get")) -}}
{{- end -}}
{{- $key := ternary list (list (include "afterpod.secret" .)) (empty (include "afterpod.makesKey" .)) -}}
{{- $ca := ternary list (list (include "afterpod.caSecret" .)) (empty (include "afterpod.hasFront" .)) -}}
{{- /* Each has its component, the suffix of its name, what it watches, and its Secrets. */ -}}
{{- $accounts := list (list "archiver" "" $rules (concat $key $ca)) -}}
{{- if eq .Values.logs "node-reader" -}}
{{- $accounts = append $accounts (list "node-reader" "-node" (list (dict "apiGroups" (list "") "resources" (list "pods") "verbs" $watch)) list) -}}
{{- else if eq .Values.logs "fluent-bit" -}}
{{- $accounts = append $accounts (list "fluent-bit" "-node" list list) -}}
{{- end -}}
{{- if $ca -}}
{{- $accounts = append $accounts (list "front" "-front" list $ca) -}}
{{- end -}}

{{- range $accounts }}
{{- $component := index . 0 }}{{ $suffix := index . 1 }}{{ $rules := index . 2 }}
{{- $account := include "afterpod.account" (list $ $suffix) }}
{{- if $.Values.serviceAccount.create }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $account }}
  namespace: {{ quote $.Release.Namespace }}
  labels:
    {{- include "afterpod.selector" (list $ $component) | nindent 4 }}
  {{- with $.Values.serviceAccount.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- $scopes := $.Values.namespaces | default (list "") }}
{{- range ternary $scopes list (and $.Values.rbac.create (not (empty $rules))) }}
{{- include "afterpod.grant" (list $ $component $suffix . $account $rules) }}
{{- end }}
{{- with index . 3 }}
{{- $rule := dict "apiGroups" (list "") "resources" (list "secrets") "resourceNames" . "verbs" (list "get" "create" "patch") }}
{{- include "afterpod.grant" (list $ $component (printf "%s-keys" $suffix) $.Release.Namespace $account (list $rule)) }}
{{- end }}
{{- end }}
