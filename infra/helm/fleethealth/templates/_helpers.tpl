{{/* Templates that take a dict want `root`, the chart's context, and `role`. */}}

{{- define "fleethealth.name" -}}
{{- $release := .Release.Name -}}
{{- $name := contains "fleethealth" $release | ternary $release (print $release "-fleethealth") -}}
{{- if gt (len $name) 40 -}}
{{- $name = print (trunc 33 $name) "-" (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- $name -}}
{{- end }}

{{- define "fleethealth.labels" -}}
app.kubernetes.io/name: fleethealth
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
app.kubernetes.io/component: {{ .role }}
{{- end }}

{{- define "fleethealth.metadata" -}}
name: {{ include "fleethealth.name" .root }}-{{ .role }}{{ .suffix }}
namespace: {{ .namespace | default .root.Release.Namespace | quote }}
labels: {{- include "fleethealth.labels" . | nindent 2 }}
{{- end }}

{{/* JSON, since Helm's TOML writes whole numbers as floats. */}}
{{- define "fleethealth.serverSettings" -}}
{{- $http := dict "listen" "0.0.0.0" "port" 8470 "key_file" "/keys/keys.json" -}}
{{- if .Values.tlsSecret -}}
{{- $http = merge $http (dict "tls_certificate" "/tls/tls.crt" "tls_key" "/tls/tls.key") -}}
{{- end -}}
{{- $own := dict "http" $http "monitoring" (dict "listen" "0.0.0.0" "port" 9470) -}}
{{- mergeOverwrite (deepCopy .Values.settings) $own | toPrettyJson -}}
{{- end }}

{{- define "fleethealth.agentSettings" -}}
{{- $scheme := .Values.tlsSecret | empty | ternary "http" "https" -}}
{{- $url := printf "%s://%s-gateway.%s.svc:8470" $scheme (include "fleethealth.name" .) .Release.Namespace -}}
{{- $own := dict "url" $url "token_file" "/token/token" "agent" (dict "host_root" "/host" "state_dir" "/state") -}}
{{- mergeOverwrite $own (deepCopy .Values.agent.settings) | toPrettyJson -}}
{{- end }}

{{/* As a JSON list, the modes of the clusters whose scheduler is the Kubernetes that the chart runs on. */}}
{{- define "fleethealth.modesHere" -}}
{{- $settings := .Values.settings -}}
{{- $modes := list -}}
{{- range append (values ($settings.clusters | default dict)) dict -}}
{{- if eq (dig "kubeconfig" "" (.scheduler | default $settings.scheduler | default dict)) "in-cluster" -}}
{{- $modes = append $modes (.mode | default $settings.mode) -}}
{{- end -}}
{{- end -}}
{{- toJson $modes -}}
{{- end }}

{{/* Not empty for a role that gets a service account's token. */}}
{{- define "fleethealth.hasToken" -}}
{{- if include "fleethealth.modesHere" .root | fromJsonArray -}}
{{- if or (eq .role "controller") (and (eq .role "setup") .root.Values.setup.fromScheduler) }}true{{ end -}}
{{- end -}}
{{- end }}

{{- define "fleethealth.pullSecrets" -}}
imagePullSecrets:
{{- range .Values.imagePullSecrets }}
  - name: {{ quote . }}
{{- else }} []
{{- end }}
{{- end }}
