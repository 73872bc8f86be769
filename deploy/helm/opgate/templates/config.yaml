{{- include "opgate.checkValues" . -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "opgate.configName" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "opgate.labels" . | nindent 4 }}
immutable: true
data: {{- include "opgate.configData" . | nindent 2 }}
