{{- /* A hook runs before the release's own ConfigMap exists, so it brings a copy. */}}
{{- if .Values.configCheck.enabled }}
{{- $name := printf "%s-config-check" (include "opgate.name" .) }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "opgate.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
data: {{- include "opgate.configData" . | nindent 2 }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "opgate.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    # A failed Job stays, so that its log can be read.
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 0
  template:
    {{- $command := concat (list "opgate" "validate" "--config" "/etc/opgate/opgate.yaml") .Values.configCheck.flags }}
    {{- $env := ternary .Values.stages.control.env dict (eq .Values.shape "stages") }}
    {{- $pod := dict "root" . "component" "config-check" "command" $command "configMap" $name "env" $env }}
    {{- include "opgate.pod" (set $pod "resources" .Values.stages.defaults.resources) | nindent 4 }}
{{- end }}
