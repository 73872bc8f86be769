{{- $port := ternary "http" "https" (empty .Values.tls.secret) -}}

{{- /* The Service records where the checkpoints are, so that an upgrade cannot leave them behind by accident. */ -}}
{{- $store := ternary "the chart's NATS" "your NATS" .Values.nats.enabled -}}
{{- if eq .Values.shape "single" }}{{ $store = "the pod's volume" }}{{ end -}}
{{- $former := lookup "v1" "Service" .Release.Namespace (include "opgate.name" .) | dig "metadata" "annotations" "opgate/store" $store -}}
{{- if ne $former $store -}}
{{- fail (printf "this release keeps its checkpoints and queues in %s, and these values would start again from the present in %s. Restore `shape` and `nats.enabled`, or run `helm uninstall` first" $former $store) -}}
{{- end -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "opgate.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "opgate.labels" . | nindent 4 }}
  annotations: {{- merge (dict "opgate/store" $store) .Values.service.annotations | toYaml | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  {{- if eq .Values.shape "single" }}
  # The pod is not ready while a source or a sink is in trouble, which is when the console is needed most.
  publishNotReadyAddresses: true
  {{- end }}
  selector: {{- include "opgate.selector" (dict "root" . "component" (include "opgate.api" .)) | nindent 4 }}
  ports:
    - {name: {{ $port }}, port: {{ .Values.service.port }}, targetPort: {{ $port }}}
