{{- $port := ternary "http" "https" (empty .Values.tls.secret) -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "opgate.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "opgate.labels" . | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  {{- if eq .Values.shape "single" }}
  # The pod is not ready while a source or a sink is in trouble, which is when the console is needed most.
  publishNotReadyAddresses: true
  {{- end }}
  selector: {{- include "opgate.selector" (dict "root" . "component" (include "opgate.api" .)) | nindent 4 }}
  ports:
    - {name: {{ $port }}, port: {{ .Values.service.port }}, targetPort: {{ $port }}}
