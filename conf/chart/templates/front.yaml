{{- if include "afterpod.hasFront" . -}}
{{- $serve := .Values.serve -}}
{{- $front := include "afterpod.frontValues" . | fromYaml -}}
{{- $selector := include "afterpod.selector" (list . "front") -}}
{{- $account := include "afterpod.account" (list . "-front") -}}
{{- $owner := printf "%s-apiservice" (include "afterpod.uniqueName" .) -}}
{{- $pagePort := ternary 8081 8080 (eq (int $serve.port) 8080) -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "afterpod.metadata" (list . "front" "-front") | nindent 2 }}
spec:
  replicas: {{ int $front.replicas }}
  # An old front stops only once a new one serves, so a bad upgrade leaves the API up.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 100%, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
  template:
    metadata:
      {{- include "afterpod.podMetadata" (list . "front" "") | nindent 6 }}
        {{- if include "afterpod.hasApiService" . }}
        afterpod/api: registered
        {{- end }}
    spec:
      serviceAccountName: {{ $account }}
      {{- include "afterpod.placement" (list . $front) | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- $selector | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        {{- if not .Values.openshift }}
        runAsUser: {{ int .Values.user }}
        runAsGroup: {{ int .Values.group }}
        fsGroup: {{ int .Values.group }}
        {{- end }}
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        {{- include "afterpod.keysContainer" (list . $front "" true) | nindent 8 }}
      containers:
        - name: front
          args:
            - front
            {{- include "afterpod.releaseFlags" . | nindent 12 }}
            - --archiver-port={{ $serve.port }}
            - --pod=$(POD)
            {{- if (.Values.ingress).host }}
            - "--page-listen=[::]:{{ $pagePort }}"
            {{- end }}
            {{- if $serve.tls.existingSecret }}
            - --tls-cert=/etc/afterpod-api-tls/tls.crt
            - --tls-key=/etc/afterpod-api-tls/tls.key
            {{- end }}
            {{- if include "afterpod.hasApiService" . }}
            - {{ include "afterpod.apiService" . | fromYaml | toJson | printf "--api-service=%s" | toJson }}
            - --api-service-owner={{ $owner }}
            {{- end }}
          {{- include "afterpod.image" . | nindent 10 }}
          securityContext:
            {{- include "afterpod.confined" . | nindent 12 }}
          resources: {{- toYaml $front.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          env:
            - name: POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          readinessProbe:
            httpGet: {path: /healthz, port: api, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: api, scheme: HTTPS}
            initialDelaySeconds: 30
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          ports:
            - {name: api, containerPort: {{ $serve.port }}}
            {{- if (.Values.ingress).host }}
            - {name: page, containerPort: {{ $pagePort }}}
            {{- end }}
          volumeMounts:
            - {name: tls, mountPath: /etc/afterpod-tls, readOnly: true}
            {{- if $serve.tls.existingSecret }}
            - {name: api-tls, mountPath: /etc/afterpod-api-tls, readOnly: true}
            {{- end }}
      volumes:
        - name: tls
          emptyDir: {medium: Memory}
        {{- with $serve.tls.existingSecret }}
        - name: api-tls
          secret: {secretName: {{ quote . }}, defaultMode: 288}
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "afterpod.metadata" (list . "front" "-front") | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}

{{- /* To find the archiver, and to know whether another front serves. */}}
{{- $rules := fromYamlArray `[{apiGroups: [""], resources: [pods], verbs: [list]}]` }}
{{- include "afterpod.grant" (list . "front" "-front" .Release.Namespace $account $rules) }}

{{- if include "afterpod.hasApiService" . }}
{{- /* This role owns the APIService, which therefore goes when the role does. */}}
{{- $rules := fromYamlArray (printf `
- {apiGroups: [apiregistration.k8s.io], resources: [apiservices], resourceNames: [v1.archive.afterpod], verbs: [get, create, patch, delete]}
- {apiGroups: [rbac.authorization.k8s.io], resources: [clusterroles], resourceNames: [%q], verbs: [get]}
- {apiGroups: [""], resources: [namespaces], resourceNames: [%q], verbs: [get, watch]}
` $owner .Release.Namespace) }}
{{- include "afterpod.grant" (list . "front" "-apiservice" "" $account $rules) }}
{{- end }}
{{- end }}
