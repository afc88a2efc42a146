{{- $storage := .Values.storage -}}
{{- $settings := include "afterpod.archiverSettings" . -}}
{{- $listens := include "afterpod.listens" . -}}
{{- $keys := include "afterpod.keysContainer" (list . .Values.archiver $listens (include "afterpod.hasFront" .)) -}}
{{- $ownsFolder := or $storage.chown (eq $storage.type "hostPath") -}}
{{- $placement := deepCopy .Values.archiver -}}
{{- if eq $storage.type "hostPath" -}}
{{- /* By name, since a node's hostname label can differ from it. */ -}}
{{- $term := dict "matchFields" (list (dict "key" "metadata.name" "operator" "In" "values" (list $storage.node))) -}}
{{- $_ := set $placement.affinity "nodeAffinity" (dict "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" (list $term))) -}}
{{- end -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "afterpod.metadata" (list . "archiver" "") | nindent 2 }}
data:
  run.yaml: |
    {{- $settings | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "afterpod.metadata" (list . "archiver" "") | nindent 2 }}
spec:
  replicas: 1
  # One writer at a time. Meanwhile senders keep their lines, and the watches resume afterwards.
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "afterpod.selector" (list . "archiver") | nindent 6 }}
  template:
    metadata:
      {{- include "afterpod.podMetadata" (list . "archiver" $settings) | nindent 6 }}
    spec:
      serviceAccountName: {{ include "afterpod.account" (list . "") }}
      {{- include "afterpod.placement" (list . $placement) | nindent 6 }}
      securityContext:
        runAsNonRoot: true
        {{- if include "afterpod.hasFixedUser" . }}
        runAsUser: {{ int .Values.user }}
        runAsGroup: {{ int .Values.group }}
        fsGroup: {{ int .Values.group }}
        {{- end }}
        # Otherwise every start would walk the archive and make all of it group-writable.
        fsGroupChangePolicy: OnRootMismatch
        {{- with include "afterpod.seLinux" (list . .Values.archiver.seLinuxOptions (eq $storage.type "hostPath")) }}{{ nindent 8 . }}{{ end }}
        seccompProfile: {type: RuntimeDefault}
      {{- if or $keys $ownsFolder }}
      initContainers:
        {{- $keys | nindent 8 }}
      {{- end }}
        {{- if $ownsFolder }}
        # Kubelet creates a new hostPath folder that only root can write to.
        - name: own-folder
          {{- include "afterpod.image" . | nindent 10 }}
          command:
            - sh
            - -ec
            {{- if $storage.shared }}
            - chown 0:{{ int .Values.group }} /archive; chmod 2771 /archive
            {{- else }}
            - if [ -O /archive ]; then chgrp {{ int .Values.group }} /archive; chmod 2751 /archive; chown {{ int .Values.user }} /archive; fi
            {{- end }}
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          resources: {{- toYaml .Values.archiver.resources | nindent 12 }}
          volumeMounts:
            - {name: archive, mountPath: /archive}
        {{- end }}
      containers:
        - name: afterpod
          # `kubectl afterpod` gives these same flags to doctor.
          args:
            - run
            - --config=/etc/afterpod/run.yaml
            {{- /* Without capabilities, root and this user cannot write in each other's folders. */}}
            - --archive=/archive{{ if $storage.shared }}/cluster{{ end }}
          {{- include "afterpod.container" (list . .Values.archiver) | nindent 10 }}
          env:
            # The archive that `why` and the other query commands read.
            - name: AFTERPOD_ARCHIVE
              value: {{ ternary "/archive/cluster\n/archive/nodes" "/archive" $storage.shared | quote }}
            {{- with .Values.archiver.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: metrics, containerPort: {{ .Values.metrics.port }}}
            {{- if $listens }}
            - {name: forward, containerPort: {{ .Values.archiver.port }}}
            {{- end }}
          volumeMounts:
            - {name: archive, mountPath: /archive}
            - {name: settings, mountPath: /etc/afterpod, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if $listens }}
            - {name: key, mountPath: /etc/afterpod-key, readOnly: true}
            {{- end }}
            {{- if .Values.metrics.tokenSecret }}
            - {name: metrics-token, mountPath: /etc/afterpod-metrics, readOnly: true}
            {{- end }}
            {{- if (.Values.notify).existingSecret }}
            - {name: notify, mountPath: /etc/afterpod-notify, readOnly: true}
            {{- end }}
            {{- if .Values.emit.sharedKeySecret }}
            - {name: emit-key, mountPath: /etc/afterpod-emit-key, readOnly: true}
            {{- end }}
            {{- with .Values.archiver.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
        {{- if include "afterpod.serves" . }}
        {{- include "afterpod.serveContainer" . | nindent 8 }}
        {{- end }}
      volumes:
        - name: archive
          {{- if eq $storage.type "hostPath" }}
          hostPath: {path: {{ quote $storage.hostPath }}, type: DirectoryOrCreate}
          {{- else }}
          persistentVolumeClaim: {claimName: {{ include "afterpod.claim" . }}}
          {{- end }}
        - name: settings
          configMap: {name: {{ include "afterpod.name" . }}}
        - name: tmp
          emptyDir: {}
        {{- if $listens }}
        - name: key
          {{- if include "afterpod.makesKey" . }}
          emptyDir: {medium: Memory}
          {{- else }}
          secret: {secretName: {{ include "afterpod.secret" . }}, defaultMode: 288}  # 0440
          {{- end }}
        {{- end }}
        {{- with .Values.metrics.tokenSecret }}
        - name: metrics-token
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- with (.Values.notify).existingSecret }}
        - name: notify
          secret: {secretName: {{ quote . }}, defaultMode: 288}
        {{- end }}
        {{- with .Values.emit.sharedKeySecret }}
        - name: emit-key
          secret: {secretName: {{ . }}, defaultMode: 288}
        {{- end }}
        {{- if include "afterpod.serves" . }}
        - name: tls
          {{- if include "afterpod.hasFront" . }}
          emptyDir: {medium: Memory}
          {{- else }}
          secret: {secretName: {{ .Values.serve.tls.existingSecret | default (include "afterpod.caSecret" .) }}, defaultMode: 288}
          {{- end }}
        - name: serve-tmp
          emptyDir: {}
        {{- end }}
        {{- with .Values.archiver.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
{{- if $listens }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "afterpod.metadata" (list . "archiver" "") | nindent 2 }}
  {{- with .Values.archiver.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.archiver.service.type }}
  selector:
    {{- include "afterpod.selector" (list . "archiver") | nindent 4 }}
  ports:
    - {name: forward, port: {{ .Values.archiver.port }}, targetPort: forward}
{{- end }}
