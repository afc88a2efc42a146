{{/*
`helm upgrade --reuse-values` leaves out the defaults of a newer chart. So a value that was added
after 0.1.0 may be absent, and has its default in the templates too.
*/}}

{{/* Short enough for a suffix within the 63 characters of a name. */}}
{{- define "afterpod.name" -}}
{{- $name := ternary .Release.Name (printf "%s-afterpod" .Release.Name) (contains "afterpod" .Release.Name) -}}
{{- $name | trunc 50 | trimSuffix "-" -}}
{{- end }}

{{/* For resources outside the release's namespace: roles, and folders on the nodes. */}}
{{- define "afterpod.uniqueName" -}}
{{ .Release.Namespace }}.{{ include "afterpod.name" . }}
{{- end }}

{{/* The rest take (list $ COMPONENT), or say what they take. `kubectl afterpod` looks for these labels. */}}
{{- define "afterpod.selector" -}}
app.kubernetes.io/name: afterpod
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
{{- with rest . }}
app.kubernetes.io/component: {{ first . }}
{{- end }}
{{- end }}

{{/* (list $ COMPONENT SUFFIX) */}}
{{- define "afterpod.metadata" -}}
{{- $ := first . -}}
name: {{ include "afterpod.name" $ }}{{ last . }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "afterpod.selector" (initial .) | nindent 2 }}
{{- end }}

{{/* (list $ COMPONENT CONFIGURATION) */}}
{{- define "afterpod.podMetadata" -}}
{{- $ := first . -}}
labels:
  {{- include "afterpod.selector" (initial .) | nindent 2 }}
  {{- with $.Values.podLabels }}{{ toYaml . | nindent 2 }}{{ end }}
annotations:
  afterpod/configuration: {{ last . | sha256sum | trunc 16 | quote }}
  afterpod/logs-kept-on: {{ include "afterpod.logsKeptOn" $ }}
  {{- with $.Values.podAnnotations }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}

{{- define "afterpod.logsKeptOn" -}}
{{- if eq .Values.shape "central" }}archiver{{ else if .Values.storage.shared }}shared-volume{{ else }}nodes{{ end -}}
{{- end }}

{{/* Not empty if the archiver receives logs over the network. */}}
{{- define "afterpod.listens" -}}
{{- if and (eq .Values.shape "central") (ne .Values.logs "api") }}yes{{ end -}}
{{- end }}

{{- define "afterpod.host" -}}
{{- .Values.archiver.host | default (printf "%s.%s.svc" (include "afterpod.name" .) .Release.Namespace) -}}
{{- end }}

{{- define "afterpod.secret" -}}
{{- .Values.sharedKey.existingSecret | default (printf "%s-key" (include "afterpod.name" .)) -}}
{{- end }}

{{- define "afterpod.claim" -}}
{{- .Values.storage.existingClaim | default (include "afterpod.name" .) -}}
{{- end }}

{{- define "afterpod.image" -}}
{{- $repository := required "set image.repository to where you pushed the image of docker/Dockerfile" .Values.image.repository -}}
{{- $tagged := printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion) -}}
image: {{ list $tagged .Values.image.digest | compact | join "@" | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* (list $ SUFFIX) */}}
{{- define "afterpod.account" -}}
{{- $account := (first .).Values.serviceAccount -}}
{{- $name := print ($account.name | default (include "afterpod.name" (first .))) (ternary (last .) "" $account.create) -}}
{{- and (eq (last .) "-node") $account.nodeName | default $name -}}
{{- end }}

{{/* Not empty if the archiver can be given rights that whoever takes over a node must not have. */}}
{{- define "afterpod.hasOwnRights" -}}
{{- $isShared := eq (include "afterpod.account" (list . "")) (include "afterpod.account" (list . "-node")) -}}
{{- if and .Values.rbac.create (not (and $isShared (has .Values.logs (list "node-reader" "fluent-bit")))) }}yes{{ end -}}
{{- end }}

{{/* Not empty unless OpenShift can choose the archiver's user and group. */}}
{{- define "afterpod.hasFixedUser" -}}
{{- $storage := .Values.storage -}}
{{- if or (not .Values.openshift) $storage.chown $storage.shared (eq $storage.type "hostPath") }}yes{{ end -}}
{{- end }}

{{/* (list $ OPTIONS USES_HOST_FOLDERS) */}}
{{- define "afterpod.seLinux" -}}
{{- $default := ternary (dict "type" "spc_t") dict (and (first .).Values.openshift (last .)) -}}
{{- with index . 1 | default $default }}seLinuxOptions: {{ toJson . }}{{ end -}}
{{- end }}

{{/* The part of Docker's folder that a node's pod mounts, if any. */}}
{{- define "afterpod.dockerMount" -}}
{{- $isWhole := and .Values.nodes.holdDockerFiles (eq .Values.logs "node-reader") -}}
{{- with .Values.nodes.dockerFolder }}{{ . }}{{ if not $isWhole }}/containers{{ end }}{{ end -}}
{{- end }}

{{- define "afterpod.confined" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}

{{/* (list $ VALUES), where VALUES is .Values.archiver or .Values.nodes */}}
{{- define "afterpod.placement" -}}
# A Service named afterpod would otherwise set AFTERPOD_* variables.
enableServiceLinks: false
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- range $key, $value := pick (last .) "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{- if $value }}
{{ dict $key $value | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{/* What the archiver's container and the node reader's have in common. (list $ VALUES) */}}
{{- define "afterpod.container" -}}
{{ include "afterpod.image" (first .) }}
securityContext:
  {{- include "afterpod.confined" . | nindent 2 }}
resources: {{- toYaml (last .).resources | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
startupProbe:
  httpGet: {path: /metrics, port: metrics}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 150
readinessProbe:
  httpGet: {path: /readyz, port: metrics}
  periodSeconds: 5
  timeoutSeconds: 5
# Not /healthz, which fails on a full disk: a restart would not fix that, and would lose logs.
livenessProbe:
  httpGet: {path: /metrics, port: metrics}
  periodSeconds: 20
  timeoutSeconds: 10
  failureThreshold: 6
{{- end }}

{{/* A role with its binding. (list $ COMPONENT SUFFIX NAMESPACE ACCOUNT RULES); no NAMESPACE means all. */}}
{{- define "afterpod.grant" -}}
{{- $ := first . }}{{ $kind := ternary "ClusterRole" "Role" (empty (index . 3)) }}
{{- $role := printf "%s%s" (include "afterpod.uniqueName" $) (index . 2) }}
{{- $metadata := dict "name" $role "labels" (include "afterpod.selector" (slice . 0 2) | fromYaml) }}
{{- with index . 3 }}{{ $_ := set $metadata "namespace" . }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{- toYaml $metadata | nindent 2 }}
rules: {{- toYaml (last .) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $role }}}
subjects:
  - {kind: ServiceAccount, name: {{ index . 4 }}, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
