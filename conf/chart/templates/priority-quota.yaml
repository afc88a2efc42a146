{{- $classes := list -}}
{{- if has .Values.logs (list "node-reader" "fluent-bit") }}{{ $classes = append $classes .Values.nodes.priorityClassName }}{{ end -}}
{{- if include "afterpod.hasFront" . }}{{ $classes = append $classes (include "afterpod.frontValues" . | fromYaml).priorityClassName }}{{ end -}}
{{- if and .Values.rbac.create (join " " $classes | contains "system-") -}}
# Some clusters, such as GKE's, admit critical pods only in a namespace with a quota for them:
# https://kubernetes.io/docs/concepts/policy/resource-quotas/#limit-priority-class-consumption-by-default
apiVersion: v1
kind: ResourceQuota
metadata:
  {{- include "afterpod.metadata" (list . "archiver" "-critical-pods") | nindent 2 }}
spec:
  hard: {pods: 100k}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}
{{- end }}
