{{- $name := include "opgate.name" . }}
{{- $labels := include "opgate.labels" . | fromYaml }}
{{- $job := include "opgate.job" . }}

{{- with .Values.monitoring.podMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- merge dict .labels $labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: opgate
      app.kubernetes.io/instance: {{ $.Release.Name | quote }}
  podMetricsEndpoints:
    - port: http
      path: /metrics
      interval: {{ .interval }}
      relabelings: [{action: replace, targetLabel: job, replacement: {{ quote $job }}}]
    {{- if $.Values.tls.secret }}
    {{- $authority := dict "secret" (dict "name" $.Values.tls.secret "key" "ca.crt") }}
    {{- $serverName := printf "%s.%s.svc" $name $.Release.Namespace }}
    - port: https
      scheme: https
      path: /metrics
      interval: {{ .interval }}
      relabelings: [{action: replace, targetLabel: job, replacement: {{ quote $job }}}]
      tlsConfig: {{- default (dict "ca" $authority "serverName" $serverName) .tlsConfig | toYaml | nindent 8 }}
    {{- end }}
{{- end }}
{{- end }}

{{- with .Values.monitoring.rules }}
{{- if .enabled }}
{{- $selector := printf "namespace=%q, job=%q" $.Release.Namespace $job }}
{{- $group := $.Files.Get "monitoring/alerts.yaml" | replace "job=\"opgate\"" $selector | fromYaml | dig "groups" list | first }}
{{- $rules := list }}
{{- $unknown := .disabled }}
{{- range $group.rules }}
{{- if not (has .alert $unknown) }}{{ $rules = append $rules . }}{{ end }}
{{- $unknown = without $unknown .alert }}
{{- end }}
{{- with $unknown }}
{{- fail (printf "monitoring.rules.disabled names %s, which monitoring/alerts.yaml does not have" (join ", " .)) }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- merge dict .labels $labels | toYaml | nindent 4 }}
spec:
  groups: {{- list (set $group "rules" $rules) | toYaml | nindent 4 }}
{{- end }}
{{- end }}

{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- merge dict .labels $labels | toYaml | nindent 4 }}
data:
  opgate.json: | {{- $.Files.Get "monitoring/dashboard.json" | nindent 4 }}
{{- end }}
{{- end }}
