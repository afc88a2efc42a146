{{- if eq .Values.logs "fluent-bit" -}}
{{- $settings := include "afterpod.fluentBitSettings" . -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "afterpod.metadata" (list . "fluent-bit" "-fluent-bit") | nindent 2 }}
data:
  fluent-bit.conf: |
    {{- $settings | nindent 4 }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "afterpod.metadata" (list . "fluent-bit" "-fluent-bit") | nindent 2 }}
spec:
  # Two Fluent Bits cannot share a buffer, so here the old one stops first.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: {{ .Values.nodes.maxSurge }}}
  selector:
    matchLabels:
      {{- include "afterpod.selector" (list . "fluent-bit") | nindent 6 }}
  template:
    metadata:
      {{- include "afterpod.podMetadata" (list . "fluent-bit" $settings) | nindent 6 }}
    spec:
      serviceAccountName: {{ include "afterpod.account" (list . "-node") }}
      automountServiceAccountToken: false
      {{- include "afterpod.placement" (list . .Values.nodes) | nindent 6 }}
      securityContext:
        # Only root may read the log files.
        runAsUser: 0
        {{- with include "afterpod.seLinux" (list . .Values.nodes.seLinuxOptions true) }}{{ nindent 8 . }}{{ end }}
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: fluent-bit
          image: {{ quote .Values.fluentBit.image }}
          command: [/fluent-bit/bin/fluent-bit, --config=/etc/afterpod/fluent-bit.conf]
          securityContext:
            {{- include "afterpod.confined" . | nindent 12 }}
          resources: {{- toYaml .Values.fluentBit.resources | nindent 12 }}
          env:
            - name: NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: SHARED_KEY
              valueFrom: {secretKeyRef: {name: {{ include "afterpod.secret" . }}, key: shared-key}}
            {{- with .Values.nodes.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: http, containerPort: {{ .Values.metrics.port }}}
          readinessProbe:
            httpGet: {path: /, port: http}
          livenessProbe:
            httpGet: {path: /, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          volumeMounts:
            - {name: logs, mountPath: {{ quote .Values.nodes.logFolder }}}
            - {name: settings, mountPath: /etc/afterpod, readOnly: true}
            {{- with include "afterpod.dockerMount" . }}
            - {name: docker, mountPath: {{ quote . }}, readOnly: true}
            {{- end }}
            {{- with .Values.nodes.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: logs
          hostPath: {path: {{ quote .Values.nodes.logFolder }}, type: Directory}
        - name: settings
          configMap: {name: {{ include "afterpod.name" . }}-fluent-bit}
        {{- with include "afterpod.dockerMount" . }}
        - name: docker
          hostPath: {path: {{ quote . }}, type: Directory}
        {{- end }}
        {{- with .Values.nodes.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
{{- end }}
