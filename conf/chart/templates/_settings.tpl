{{/* The config files of `afterpod run`. As environment variables, they would affect `why` too. */}}

{{- define "afterpod.commonSettings" -}}
metrics: "0.0.0.0:{{ .Values.metrics.port }}"
{{- if .Values.metrics.tokenSecret }}
metrics-token-file: /etc/afterpod-metrics/token
{{- end }}
{{- with .Values.namespaces }}
namespace: {{ toJson . }}
{{- end }}
{{- with .Values.selector }}
selector: {{ quote . }}
{{- end }}
{{- with .Values.clusterName }}
cluster: {{ quote . }}
{{- end }}
{{- if include "afterpod.listens" . }}
shared-key-file: /etc/afterpod-key/shared-key
{{- end }}
{{- end }}

{{- define "afterpod.archiverDefaults" -}}
{{ include "afterpod.commonSettings" . }}
max-size: {{ quote .Values.archiver.maxSize }}
max-age: {{ quote .Values.maxAge }}
{{- if include "afterpod.listens" . }}
listen: "0.0.0.0:{{ .Values.archiver.port }}"
{{- end }}
{{- if eq .Values.logs "api" }}
api-logs: true
{{- end }}
{{- if and .Values.rbac.create (include "afterpod.serves" .) }}
watch-namespaces: true
{{- end }}
{{- if .Values.storage.shared }}
node-archive: /archive/nodes
{{- end }}
{{- with .Values.notify }}
stuck-after: {{ quote .stuckAfter }}
{{- if .existingSecret }}
notify-file: /etc/afterpod-notify/urls
notify-on: {{ join "," .states | quote }}
notify-no-logs: {{ not .logText }}
notify-command: kubectl afterpod
{{- with include "afterpod.pageUrl" $ }}
page-url: {{ . }}
{{- end }}
{{- end }}
{{- end }}
{{- with .Values.emit.to }}
emit-to: {{ quote . }}
{{- if $.Values.emit.sharedKeySecret }}
emit-shared-key-file: /etc/afterpod-emit-key/shared-key
{{- else }}
emit-no-key: true
{{- end }}
{{- with $.Values.emit.kinds }}
emit-kinds: {{ quote . }}
{{- end }}
{{- end }}
{{- end }}

{{- define "afterpod.nodeDefaults" -}}
{{ include "afterpod.commonSettings" . }}
node-logs: {{ .Values.nodes.logFolder }}/pods
{{- with .Values.nodes.dockerFolder }}
docker-logs: {{ . }}/containers
{{- end }}
hold-dir: {{ ternary .Values.nodes.dockerFolder .Values.nodes.logFolder .Values.nodes.holdDockerFiles }}/afterpod-held.{{ include "afterpod.uniqueName" . }}
{{- if .Values.nodes.cgroupFolder }}
cgroups: /host-cgroups
{{- end }}
writer-from-node: true
max-size: {{ quote .Values.nodes.maxSize }}
{{- if eq .Values.shape "central" }}
max-age: {{ quote .Values.nodes.maxAge }}
emit-to: "{{ include "afterpod.host" . }}:{{ .Values.archiver.port }}"
emit-kinds: all
emit-tls-from-key: true
{{- else }}
max-age: {{ quote .Values.maxAge }}
{{- end }}
{{- if .Values.storage.shared }}
state-dir: /state
expire-absent-writers: true
{{- end }}
{{- end }}

{{- define "afterpod.archiverSettings" -}}
{{ mergeOverwrite (include "afterpod.archiverDefaults" . | fromYaml) .Values.archiver.settings | toYaml }}
{{- end }}

{{- define "afterpod.nodeSettings" -}}
{{ mergeOverwrite (include "afterpod.nodeDefaults" . | fromYaml) .Values.nodes.settings | toYaml }}
{{- end }}

{{/* conf/fluent-bit/output.conf gives the reason for each setting. */}}
{{- define "afterpod.fluentBitSettings" -}}
{{- $buffer := printf "%s/afterpod-fluent-bit.%s" .Values.nodes.logFolder (include "afterpod.uniqueName" .) -}}
{{- $paths := list -}}
{{- range .Values.namespaces | default (list "") -}}
{{- $paths = append $paths (printf "%s/pods/%s*/*/*.log" $.Values.nodes.logFolder (ternary "" (printf "%s_" .) (empty .))) -}}
{{- end -}}
[SERVICE]
    Flush                     1
    storage.path              {{ $buffer }}
    scheduler.base            1
    scheduler.cap             10
    HTTP_Server               On
    HTTP_Port                 {{ .Values.metrics.port }}

[INPUT]
    Name                      tail
    Path                      {{ join "," $paths }}
    Tag                       archive.*
    multiline.parser          cri, docker
    Refresh_Interval          0.100000000
    Read_from_Head            On
    Rotate_Wait               60
    DB                        {{ $buffer }}/offsets.db
    DB.compare_filename       On
    Buffer_Max_Size           8MB
    Skip_Long_Lines           On
    storage.type              filesystem

[OUTPUT]
    Name                      forward
    Match                     archive.*
    Host                      {{ include "afterpod.host" . | trimAll "[]" }}
    Port                      {{ .Values.archiver.port }}
    Require_ack_response      On
    Retry_Limit               no_limits
    net.io_timeout            60s
    storage.total_limit_size  5G
    Shared_Key                ${SHARED_KEY}
    Self_Hostname             ${NODE}
{{- end }}
