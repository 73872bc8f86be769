{{/* The prefix of every object's name. It leaves room for the longest suffix within 63 characters. */}}
{{- define "opgate.name" -}}
{{- $name := ternary .Release.Name (printf "%s-opgate" .Release.Name) (contains "opgate" .Release.Name) -}}
{{- if gt (len $name) 44 -}}
{{- $name = printf "%s-%s" (trunc 37 $name) (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- $name | replace "." "-" -}}
{{- end }}

{{- define "opgate.labels" -}}
app.kubernetes.io/name: opgate
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{/* The labels of one component's pods. Takes `root` and `component`. */}}
{{- define "opgate.selector" -}}
app.kubernetes.io/name: opgate
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
app.kubernetes.io/component: {{ .component }}
{{- end }}

{{/* The component that serves the API. */}}
{{- define "opgate.api" -}}
{{ ternary "run" "control" (eq .Values.shape "single") }}
{{- end }}

{{/* Not empty if the chart runs NATS. */}}
{{- define "opgate.hasNats" -}}
{{ if and (eq .Values.shape "stages") .Values.nats.enabled }}true{{ end }}
{{- end }}

{{/* The URL of each NATS node, separated by commas. Takes `root`, `user` and `port`. */}}
{{- define "opgate.natsUrls" -}}
{{- $name := printf "%s-nats" (include "opgate.name" .root) -}}
{{- range $node := until 3 -}}
{{ if $node }},{{ end }}nats://{{ $.user }}:$(NATS_PASSWORD)@{{ $name }}-{{ $node }}.{{ $name }}.{{ $.root.Release.Namespace }}.svc:{{ $.port }}
{{- end -}}
{{- end }}

{{/* The `job` label of this release's metrics. */}}
{{- define "opgate.job" -}}
{{ .Release.Namespace }}/{{ include "opgate.name" . }}
{{- end }}
