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
{{- $accounts := list (list "archiver" "" $rules) -}}
{{- if eq .Values.logs "node-reader" -}}
{{- $accounts = append $accounts (list "node-reader" "-node" (list (dict "apiGroups" (list "") "resources" (list "pods") "verbs" $watch))) -}}
{{- else if eq .Values.logs "fluent-bit" -}}
{{- $accounts = append $accounts (list "fluent-bit" "-node" list) -}}
{{- end -}}

{{- range $accounts }}
{{- $component := index . 0 }}{{ $suffix := index . 1 }}{{ $rules := index . 2 }}
{{- $role := printf "%s%s" (include "afterpod.uniqueName" $) $suffix }}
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
{{- $kind := ternary "ClusterRole" "Role" (empty .) }}
{{- $metadata := dict "name" $role "labels" (include "afterpod.selector" (list $ $component) | fromYaml) }}
{{- with . }}{{ $_ := set $metadata "namespace" . }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{- toYaml $metadata | nindent 2 }}
rules: {{- toYaml $rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $role }}}
subjects:
  - {kind: ServiceAccount, name: {{ $account }}, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
{{- end }}
