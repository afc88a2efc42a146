{{- if .Values.serve.enabled -}}
{{- $serve := .Values.serve -}}
{{- $service := printf "%s-api" (include "afterpod.name" .) -}}
{{- $labels := include "afterpod.selector" (list . "serve") -}}
{{- $ca := $serve.tls.caBundle | b64enc -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "afterpod.metadata" (list . "serve" "-api") | nindent 2 }}
  {{- with $serve.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $serve.service.type }}
  # The archive stays readable while its writer is not ready, as on a full disk.
  publishNotReadyAddresses: true
  selector:
    {{- include "afterpod.selector" (list . "archiver") | nindent 4 }}
  ports:
    - {name: api, port: 443, targetPort: api}

{{- if not $serve.tls.existingSecret }}
{{- $own := printf "%s.%s.svc" $service .Release.Namespace }}
{{- $hosts := prepend $serve.tls.hosts $own }}
{{- $installed := lookup "v1" "Secret" .Release.Namespace (include "afterpod.serveSecret" .) }}
{{- $data := dig "data" dict $installed }}
{{- if ne (dig "metadata" "annotations" "afterpod/hosts" "" $installed) (join "," $hosts) }}
{{- $addresses := list }}{{ $names := list }}
{{- range $hosts }}
{{- if regexMatch "^[0-9.]+$|:" . }}{{ $addresses = append $addresses . }}{{ else }}{{ $names = append $names . }}{{ end }}
{{- end }}
{{- /* The CA's key is not kept, so it can never sign anything else. */}}
{{- $authority := genCA "afterpod-ca" 3650 }}
{{- $signed := genSignedCert "afterpod" $addresses $names 3650 $authority }}
{{- $data = dict "ca.crt" (b64enc $authority.Cert) "tls.crt" (b64enc $signed.Cert) "tls.key" (b64enc $signed.Key) }}
{{- end }}
{{- $ca = get $data "ca.crt" }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "afterpod.metadata" (list . "serve" "-api-tls") | nindent 2 }}
  annotations:
    afterpod/hosts: {{ join "," $hosts | quote }}
type: kubernetes.io/tls
data: {{- toYaml $data | nindent 2 }}
{{- end }}

{{- $role := printf "%s-serve" (include "afterpod.uniqueName" .) }}
{{- $account := dict "kind" "ServiceAccount" "name" (include "afterpod.account" (list . "")) "namespace" .Release.Namespace }}
{{- if .Values.rbac.create }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role }}
  labels: {{- $labels | nindent 4 }}
rules:
  # These two only ask: nothing is stored.
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  # For the time at which a namespace was created.
  - {apiGroups: [""], resources: [namespaces], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $role }}
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $role }}}
subjects: [{{ toJson $account }}]
{{- end }}

{{- if $serve.apiService.enabled }}
---
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata:
  name: v1.archive.afterpod
  labels: {{- $labels | nindent 4 }}
  {{- with $serve.apiService.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  group: archive.afterpod
  version: v1
  groupPriorityMinimum: 100
  versionPriority: 100
  service: {name: {{ $service }}, namespace: {{ quote .Release.Namespace }}, port: 443}
  {{- with $ca }}
  caBundle: {{ . }}
  {{- end }}
{{- if .Values.rbac.create }}
{{- $reader := printf "%s-reader" (include "afterpod.uniqueName" .) }}
---
# To recognise kube-apiserver by its front-proxy certificate.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $role }}
  namespace: kube-system
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: extension-apiserver-authentication-reader}
subjects: [{{ toJson $account }}]
---
# This only gets a request past kube-apiserver. afterpod then requires `get` on `pods/log`.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $reader }}
  labels:
    {{- $labels | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - {apiGroups: [archive.afterpod], resources: [archivedpods], verbs: [get, list]}
  - {apiGroups: [archive.afterpod], resources: [archivedpods/log, queries/log], verbs: [get]}
{{- if $serve.apiService.allUsers }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $reader }}
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $reader }}}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:authenticated"}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
