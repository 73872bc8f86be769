{{- if and (eq .Values.shape "single") (not .Values.single.volume.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "opgate.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "opgate.labels" . | nindent 4 }}
  annotations:
    # It holds changes that may not have been delivered yet.
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.single.volume.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ .Values.single.volume.size }}}
{{- end }}
