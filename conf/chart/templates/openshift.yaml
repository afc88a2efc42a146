{{- /* OpenShift's default constraints forbid host folders, uid 0 and a fixed user. */ -}}
{{- $accounts := list -}}
{{- if has .Values.logs (list "node-reader" "fluent-bit") -}}
{{- $accounts = append $accounts (include "afterpod.account" (list . "-node")) -}}
{{- end -}}
{{- if include "afterpod.hasFixedUser" . -}}
{{- $accounts = append $accounts (include "afterpod.account" (list . "")) -}}
{{- end -}}
{{- if and .Values.openshift .Values.rbac.create $accounts -}}
apiVersion: security.openshift.io/v1
kind: SecurityContextConstraints
metadata:
  name: {{ include "afterpod.uniqueName" . }}
  labels:
    {{- include "afterpod.selector" (list .) | nindent 4 }}
users:
  {{- range uniq $accounts }}
  - system:serviceaccount:{{ $.Release.Namespace }}:{{ . }}
  {{- end }}
allowHostDirVolumePlugin: true
allowHostIPC: false
allowHostNetwork: false
allowHostPID: {{ .Values.nodes.hostPID }}
allowHostPorts: false
allowPrivilegeEscalation: false
allowPrivilegedContainer: false
allowedCapabilities: [CHOWN]
requiredDropCapabilities: [ALL]
readOnlyRootFilesystem: true
runAsUser: {type: RunAsAny}
seLinuxContext: {type: RunAsAny}
fsGroup: {type: RunAsAny}
supplementalGroups: {type: RunAsAny}
seccompProfiles: [runtime/default]
volumes: [configMap, downwardAPI, emptyDir, hostPath, persistentVolumeClaim, projected, secret]
{{- end }}
