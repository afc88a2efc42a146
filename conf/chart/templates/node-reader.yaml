{{- if eq .Values.logs "node-reader" -}}
{{- $nodes := .Values.nodes -}}
{{- $shared := .Values.storage.shared -}}
{{- $settings := include "afterpod.nodeSettings" . -}}
{{- $sends := include "afterpod.listens" . -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "afterpod.metadata" (list . "node-reader" "-node") | nindent 2 }}
data:
  run.yaml: |
    {{- $settings | nindent 4 }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "afterpod.metadata" (list . "node-reader" "-node") | nindent 2 }}
spec:
  # The new reader holds files before the old one is stopped, so that no pod is missed.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: {{ $nodes.maxSurge }}, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "afterpod.selector" (list . "node-reader") | nindent 6 }}
  template:
    metadata:
      {{- include "afterpod.podMetadata" (list . "node-reader" $settings) | nindent 6 }}
    spec:
      serviceAccountName: {{ include "afterpod.account" (list . "-node") }}
      {{- include "afterpod.placement" (list . $nodes) | nindent 6 }}
      {{- if $nodes.hostPID }}
      hostPID: true
      {{- end }}
      securityContext:
        # Only a file's owner may make a hard link to it. That needs no capability.
        runAsUser: 0
        runAsGroup: {{ int .Values.group }}
        {{- if $shared }}
        # The same as the archiver's: only the first pod to mount a volume may get to set its group.
        fsGroup: {{ int .Values.group }}
        fsGroupChangePolicy: OnRootMismatch
        {{- end }}
        {{- with include "afterpod.seLinux" (list . $nodes.seLinuxOptions true) }}{{ nindent 8 . }}{{ end }}
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: afterpod
          args:
            - run
            - --config=/etc/afterpod/run.yaml
            - --archive=/archive{{ if $shared }}/nodes{{ end }}
            - --node=$(NODE)
          {{- include "afterpod.container" (list . $nodes) | nindent 10 }}
          env:
            - name: NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- with $nodes.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: metrics, containerPort: {{ .Values.metrics.port }}}
          volumeMounts:
            # One writable mount for the logs and the held files: links cannot cross mounts.
            - {name: logs, mountPath: {{ quote $nodes.logFolder }}}
            {{- with include "afterpod.dockerMount" . }}
            - {name: docker, mountPath: {{ quote . }}, readOnly: {{ not $nodes.holdDockerFiles }}}
            {{- end }}
            {{- if $nodes.cgroupFolder }}
            - {name: cgroups, mountPath: /host-cgroups, readOnly: true}
            {{- end }}
            - {name: host, mountPath: {{ ternary "/state" "/archive" $shared }}}
            - {name: settings, mountPath: /etc/afterpod, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if $shared }}
            - {name: archive, mountPath: /archive}
            {{- end }}
            {{- if $sends }}
            - {name: key, mountPath: /etc/afterpod-key, readOnly: true}
            {{- end }}
            {{- if .Values.metrics.tokenSecret }}
            - {name: metrics-token, mountPath: /etc/afterpod-metrics, readOnly: true}
            {{- end }}
            {{- with $nodes.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: logs
          hostPath: {path: {{ quote $nodes.logFolder }}, type: Directory}
        {{- with include "afterpod.dockerMount" . }}
        - name: docker
          hostPath: {path: {{ quote . }}, type: Directory}
        {{- end }}
        {{- with $nodes.cgroupFolder }}
        - name: cgroups
          hostPath: {path: {{ quote . }}, type: Directory}
        {{- end }}
        - name: host
          hostPath: {path: "{{ $nodes.hostPath }}/{{ include "afterpod.uniqueName" . }}", type: DirectoryOrCreate}
        - name: settings
          configMap: {name: {{ include "afterpod.name" . }}-node}
        - name: tmp
          emptyDir: {}
        {{- if $shared }}
        - name: archive
          persistentVolumeClaim: {claimName: {{ include "afterpod.claim" . }}}
        {{- end }}
        {{- if $sends }}
        # Mounted, since the right to create a Secret can get any account's token.
        - name: key
          secret: {secretName: {{ include "afterpod.secret" . }}, defaultMode: 288}
        {{- end }}
        {{- with .Values.metrics.tokenSecret }}
        - name: metrics-token
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- with $nodes.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
{{- end }}
