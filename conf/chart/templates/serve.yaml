{{- if include "afterpod.serves" . -}}
{{- $serve := .Values.serve -}}
{{- $hasFront := include "afterpod.hasFront" . -}}
{{- $labels := include "afterpod.selector" (list . "serve") -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "afterpod.metadata" (list . "serve" "-api") | nindent 2 }}
  {{- with $serve.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $serve.service.type }}
  {{- if not $hasFront }}
  # The archive stays readable while its writer is not ready, as on a full disk.
  publishNotReadyAddresses: true
  {{- end }}
  selector:
    {{- include "afterpod.selector" (list . (ternary "archiver" "front" (empty $hasFront))) | nindent 4 }}
  ports:
    - {name: api, port: 443, targetPort: api}

{{- if not $hasFront }}
{{- $apiService := include "afterpod.apiService" . | fromYaml }}
{{- if not $serve.tls.existingSecret }}
{{- $hosts := include "afterpod.apiHosts" . | splitList "," }}
{{- $installed := lookup "v1" "Secret" .Release.Namespace (include "afterpod.caSecret" .) }}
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
{{- $_ := set $apiService.spec "caBundle" (get $data "ca.crt") }}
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
{{- if include "afterpod.hasApiService" . }}
---
{{ toYaml $apiService }}
{{- end }}
{{- end }}

{{- if .Values.rbac.create }}
{{- /* The reviews only ask: nothing is stored. A namespace tells when it was created, and who reads it later. */}}
{{- $rules := fromYamlArray `
- {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
- {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
- {apiGroups: [""], resources: [namespaces], verbs: [get, list, watch]}
` }}
{{- include "afterpod.grant" (list . "serve" "-serve" "" (include "afterpod.account" (list . "")) $rules) }}

{{- if include "afterpod.hasApiService" . }}
{{- $reader := printf "%s-reader" (include "afterpod.uniqueName" .) }}
---
# To recognise kube-apiserver by its front-proxy certificate.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ include "afterpod.uniqueName" . }}-apiservice
  namespace: kube-system
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: extension-apiserver-authentication-reader}
subjects:
  - {kind: ServiceAccount, name: {{ include "afterpod.account" (list . (ternary "" "-front" (empty $hasFront))) }}, namespace: {{ quote .Release.Namespace }}}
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
