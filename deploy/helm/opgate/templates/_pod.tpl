{{/* What the pods of Opgate and of NATS have in common. Takes `root` and `component`. */}}
{{- define "opgate.podSettings" -}}
{{- $values := .root.Values -}}
automountServiceAccountToken: false
# Otherwise Kubernetes adds variables such as OPGATE_PORT, which are named after Services.
enableServiceLinks: false
securityContext: {{- toYaml $values.podSecurityContext | nindent 2 }}
{{- range $key := list "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
{{- with get $values $key }}
{{ $key }}: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
{{- with $values.spreadOver }}
topologySpreadConstraints:
  {{- range . }}
  - topologyKey: {{ . }}
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "opgate.selector" $ | nindent 8 }}
  {{- end }}
{{- end }}
{{- end }}

{{/*
A pod of Opgate. Takes `root`, `component`, `command`, `resources` and `env`, and optionally:
  configMap      mounted at /etc/opgate
  claim          mounted at /var/lib/opgate
  tlsSecret      mounted at /etc/opgate-tls
  readinessPath  set for a pod that listens on a port. A pod without it runs once
*/}}
{{- define "opgate.pod" -}}
{{- $values := .root.Values -}}
metadata:
  labels: {{- merge (include "opgate.selector" . | fromYaml) $values.podLabels | toYaml | nindent 4 }}
  {{- with $values.podAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- include "opgate.podSettings" . | nindent 2 }}
  {{- with $values.serviceAccountName }}
  serviceAccountName: {{ . | quote }}
  {{- end }}
  restartPolicy: {{ if .readinessPath }}Always{{ else }}Never{{ end }}
  # Opgate finishes its work for up to 8 s, and then gives its private NATS up to 10 s.
  terminationGracePeriodSeconds: 30
  containers:
    - name: opgate
      image: {{ printf "%s:%s" $values.image.repository (default .root.Chart.AppVersion $values.image.tag) | quote }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      command: {{ toJson .command }}
      envFrom: {{- prepend $values.envFrom (dict "secretRef" (dict "name" $values.secret)) | toYaml | nindent 8 }}
      env: {{- include "opgate.env" . | trim | nindent 8 }}
      {{- if .readinessPath }}
      {{- include "opgate.probes" . | nindent 6 }}
      {{- end }}
      resources: {{- toYaml .resources | nindent 8 }}
      securityContext: {{- toYaml $values.securityContext | nindent 8 }}
      terminationMessagePolicy: FallbackToLogsOnError
      volumeMounts:
        # `opgate verify` and sweeps keep their working sets in temporary files.
        - {name: tmp, mountPath: /tmp}
        {{- if .configMap }}
        - {name: config, mountPath: /etc/opgate, readOnly: true}
        {{- end }}
        {{- if .claim }}
        - {name: data, mountPath: /var/lib/opgate}
        {{- end }}
        {{- if .tlsSecret }}
        - {name: tls, mountPath: /etc/opgate-tls, readOnly: true}
        {{- end }}
        {{- range $index, $secret := $values.secretMounts }}
        - {name: secret-{{ $index }}, mountPath: /etc/opgate-secrets/{{ $secret }}, readOnly: true}
        {{- end }}
        {{- with $values.volumeMounts }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  volumes:
    - {name: tmp, emptyDir: {}}
    {{- with .configMap }}
    - name: config
      configMap:
        name: {{ . }}
        items:
          - {key: opgate.yaml, path: opgate.yaml}
          {{- range $path, $_ := $values.scripts }}
          - {key: {{ include "opgate.scriptKey" $path }}, path: {{ quote $path }}}
          {{- end }}
    {{- end }}
    {{- with .claim }}
    - {name: data, persistentVolumeClaim: {claimName: {{ quote . }}}}
    {{- end }}
    {{- with .tlsSecret }}
    - {name: tls, secret: {secretName: {{ quote . }}}}
    {{- end }}
    {{- range $index, $secret := $values.secretMounts }}
    - {name: secret-{{ $index }}, secret: {secretName: {{ quote $secret }}}}
    {{- end }}
    {{- with $values.volumes }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}

{{/* Takes `root`, and the component's own `env`. A key of the Secret is named so that the pod says if it is missing. */}}
{{- define "opgate.env" -}}
{{- $values := .root.Values -}}
{{- $env := dict "OPGATE_TOKEN" (dict "valueFrom" (dict "secretKeyRef" (dict "name" $values.secret "key" "OPGATE_TOKEN"))) -}}
{{- range $more := list $values.env .env }}
{{- range $name, $value := $more }}{{ $_ := set $env $name $value }}{{ end }}
{{- end }}
{{- if include "opgate.hasNats" .root }}
- name: NATS_PASSWORD
  valueFrom: {secretKeyRef: {name: {{ quote $values.secret }}, key: NATS_PASSWORD}}
- name: OPGATE_NATS
  value: {{ include "opgate.natsUrls" (dict "root" .root "user" "opgate" "port" 4222) | quote }}
{{- end }}
{{- range $name, $value := $env }}
- name: {{ quote $name }}
  {{- if kindIs "map" $value }}
  valueFrom: {{- toYaml $value.valueFrom | nindent 4 }}
  {{- else if kindIs "string" $value }}
  value: {{ toJson $value }}
  {{- else }}
  {{- /* Without toJson, Helm writes a million as 1e+06. */}}
  value: {{ toJson $value | quote }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Liveness never depends on MongoDB, NATS or a sink, because a restart would not bring them back. */}}
{{- define "opgate.probes" -}}
{{- $port := ternary "http" "https" (empty .tlsSecret) -}}
ports:
  - {name: {{ $port }}, containerPort: 7400}
# `opgate run` answers only after its NATS has recovered the store. This allows it 30 minutes.
startupProbe:
  httpGet: {path: /healthz, port: {{ $port }}, scheme: {{ upper $port }}}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 900
livenessProbe:
  httpGet: {path: /healthz, port: {{ $port }}, scheme: {{ upper $port }}}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: {path: {{ .readinessPath }}, port: {{ $port }}, scheme: {{ upper $port }}}
  periodSeconds: 5
  timeoutSeconds: 3
{{- end }}

{{/* A disruption budget. Takes `root`, `component`, `name` and `maxUnavailable`. */}}
{{- define "opgate.budget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .name }}
  namespace: {{ .root.Release.Namespace | quote }}
  labels: {{- include "opgate.labels" .root | nindent 4 }}
spec:
  maxUnavailable: {{ .maxUnavailable }}
  {{- if ne .component "nats" }}
  # A pod is not ready while one of its sinks is stalled. That must not block the drain of a node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  {{- end }}
  selector:
    matchLabels: {{- include "opgate.selector" . | nindent 6 }}
{{- end }}
