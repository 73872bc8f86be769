{{- define "opgate.natsConfig" -}}
server_name: $QUOTED_POD_NAME
listen: "0.0.0.0:4222"
http: "0.0.0.0:8222"
authorization { user: opgate, password: $QUOTED_PASSWORD }
jetstream { store_dir: "/data", max_file_store: {{ .Values.nats.volume.size }} }
cluster {
  name: opgate
  listen: "0.0.0.0:6222"
  routes: $ROUTES
  no_advertise: true
  authorization { user: route, password: $QUOTED_PASSWORD }
}
{{- end }}

{{- if include "opgate.hasNats" . }}
{{- $name := printf "%s-nats" (include "opgate.name" .) }}
{{- $nats := dict "root" . "component" "nats" "name" $name "maxUnavailable" 1 }}
{{- $routes := include "opgate.natsUrls" (dict "root" . "user" "route" "port" 6222) | splitList "," }}
{{- $config := include "opgate.natsConfig" . }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "opgate.labels" . | nindent 4 }}
data:
  nats.conf: | {{- $config | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "opgate.labels" . | nindent 4 }}
spec:
  clusterIP: None
  # The nodes must find each other before any of them can be ready.
  publishNotReadyAddresses: true
  selector: {{- include "opgate.selector" $nats | nindent 4 }}
  ports:
    - {name: client, port: 4222, targetPort: client, appProtocol: tcp}
    - {name: cluster, port: 6222, targetPort: cluster, appProtocol: tcp}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "opgate.labels" . | nindent 4 }}
spec:
  replicas: 3
  serviceName: {{ $name }}
  # A node has no leader, and so is not ready, until a second one runs.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "opgate.selector" $nats | nindent 6 }}
  template:
    metadata:
      labels: {{- include "opgate.selector" $nats | nindent 8 }}
      annotations:
        checksum/config: {{ sha256sum $config | quote }}
    spec:
      {{- include "opgate.podSettings" $nats | nindent 6 }}
      terminationGracePeriodSeconds: 60
      containers:
        - name: nats
          image: {{ printf "%s:%s" .Values.nats.image.repository .Values.nats.image.tag | quote }}
          imagePullPolicy: {{ .Values.nats.image.pullPolicy }}
          command: [nats-server, --config, /etc/nats/nats.conf]
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: NATS_PASSWORD
              valueFrom: {secretKeyRef: {name: {{ quote .Values.secret }}, key: NATS_PASSWORD}}
            # NATS parses a variable as config text, in which a word that starts with a digit is a number.
            - {name: QUOTED_POD_NAME, value: '"$(POD_NAME)"'}
            - {name: QUOTED_PASSWORD, value: '"$(NATS_PASSWORD)"'}
            - {name: ROUTES, value: {{ toJson $routes | quote }}}
          ports:
            - {name: client, containerPort: 4222}
            - {name: cluster, containerPort: 6222}
            - {name: monitor, containerPort: 8222}
          # Passes when the node has caught up on every stream. Only then may a rollout or a drain stop the next node.
          startupProbe:
            httpGet: {path: /healthz, port: monitor}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          livenessProbe:
            httpGet: {path: "/healthz?js-enabled-only=true", port: monitor}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: "/healthz?js-server-only=true", port: monitor}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{- toYaml .Values.nats.resources | nindent 12 }}
          securityContext: {{- toYaml .Values.securityContext | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: config, mountPath: /etc/nats, readOnly: true}
            - {name: data, mountPath: /data}
      volumes:
        - {name: config, configMap: {name: {{ $name }}}}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.nats.volume.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.nats.volume.size }}}
{{- if .Values.disruptionBudget.enabled }}
---
{{ include "opgate.budget" $nats }}
{{- end }}
{{- end }}
