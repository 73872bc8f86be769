{{- /* One Deployment for `opgate run`, or one for each service. */}}
{{- $isSingle := eq .Values.shape "single" }}
{{- $services := ternary (dict "run" .Values.single) (omit .Values.stages "defaults") $isSingle }}
{{- range $component, $own := $services }}
{{- $name := printf "%s-%s" (include "opgate.name" $) $component }}
{{- $replicas := ternary 1 (dig "replicas" $.Values.stages.defaults.replicas $own) $isSingle | int }}
{{- $pod := dict "root" $ "component" $component "env" $own.env "readinessPath" "/readyz" }}
{{- $_ := set $pod "resources" (ternary $own.resources (default $.Values.stages.defaults.resources $own.resources) $isSingle) }}
{{- $command := list (printf "opgate-%s" $component) }}

{{- if $isSingle }}
{{- $command = list "opgate" "run" "--data-dir" "/var/lib/opgate/data" }}
{{- $_ := set $pod "claim" (default (include "opgate.name" $) $own.volume.existingClaim) }}
{{- end }}

{{- if eq $component (include "opgate.api" $) }}
{{- $command = concat $command (list "--config" "/etc/opgate/opgate.yaml") }}
{{- $_ := set $pod "configMap" (include "opgate.configName" $) }}
{{- with $.Values.tls.secret }}
{{- $command = concat $command (list "--tls-cert" "/etc/opgate-tls/tls.crt" "--tls-key" "/etc/opgate-tls/tls.key") }}
{{- $_ := set $pod "tlsSecret" . }}
{{- end }}
{{- end }}

{{- /* Control's /readyz judges the whole deployment. One stalled sink would take every replica out of the Service. */}}
{{- if eq $component "control" }}
{{- $_ := set $pod "readinessPath" "/healthz" }}
{{- end }}
{{- $_ := set $pod "command" (concat $command (list "--listen" "0.0.0.0:7400")) }}

{{- if $replicas }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "opgate.labels" $ | nindent 4 }}
spec:
  replicas: {{ $replicas }}
  {{- if $isSingle }}
  # Only one process can use the volume.
  strategy: {type: Recreate}
  {{- else }}
  # An old pod stops only after a new one has been ready for a while. A control whose config is refused exits sooner.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  minReadySeconds: 15
  {{- end }}
  selector:
    matchLabels: {{- include "opgate.selector" $pod | nindent 6 }}
  template: {{- include "opgate.pod" $pod | nindent 4 }}
{{- if $.Values.disruptionBudget.enabled }}
---
{{ include "opgate.budget" (dict "root" $ "component" $component "name" $name "maxUnavailable" $.Values.disruptionBudget.maxUnavailable) }}
{{- end }}
{{- end }}
{{- end }}
