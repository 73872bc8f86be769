{{/* A ConfigMap's key cannot hold a slash, and a script's path can. */}}
{{- define "opgate.scriptKey" -}}
script-{{ sha256sum . | trunc 12 }}
{{- end }}

{{- define "opgate.configData" -}}
opgate.yaml: {{ toJson .Values.config }}
{{- range $path, $text := .Values.scripts }}
{{ include "opgate.scriptKey" $path }}: {{ toJson $text }}
{{- end }}
{{- end }}

{{/*
Each config has a ConfigMap of its own. So a new config restarts the pods that mount it, and an old pod that restarts
during a rolling deploy never reads the new file with its old variables.
*/}}
{{- define "opgate.configName" -}}
{{ include "opgate.name" . }}-config-{{ include "opgate.configData" . | sha256sum | trunc 10 }}
{{- end }}

{{/* The checks that values.schema.json cannot make, or cannot explain. */}}
{{- define "opgate.checkValues" -}}
{{- if not .Values.image.repository }}
{{- fail "image.repository is not set. Build the Dockerfile, push the image, and add --set image.repository=REGISTRY/opgate" }}
{{- end }}
{{- if not .Values.config }}
{{- fail "config is not set. Add --set-file config=opgate.yaml" }}
{{- end }}
{{- if not .Values.secret }}
{{- fail "secret is not set. Create a Secret with OPGATE_TOKEN and the config's variables, and add --set secret=NAME" }}
{{- end }}
{{- if include "opgate.hasNats" . }}
{{- if hasKey .Values.env "OPGATE_NATS" }}
{{- fail "env.OPGATE_NATS names a NATS of your own, and the chart would run one too. Add --set nats.enabled=false" }}
{{- end }}
{{- /* If Helm cannot parse the config, `opgate validate` says what is wrong with it. */}}
{{- $config := fromYaml .Values.config }}
{{- if not (or $config.Error (and (kindIs "map" $config.bus) (hasKey $config.bus "replicas"))) }}
{{- fail "each queue would be stored on only one of the three NATS nodes. Add `bus: {replicas: 3}` to the config" }}
{{- end }}
{{- $version := regexFind "^[0-9]+\\.[0-9]+\\.[0-9]+" .Values.nats.image.tag }}
{{- if or (and $version (semverCompare "<2.10.27" $version)) (regexMatch "^2\\.[0-9]($|-)" .Values.nats.image.tag) }}
{{- fail "a cluster of this NATS can lose data when a node is killed. Set nats.image.tag to 2.10.27 or later" }}
{{- end }}
{{- end }}
{{- end }}
