apiVersion: v1
kind: ConfigMap
metadata: {{- include "fleethealth.metadata" (dict "root" . "role" "settings") | nindent 2 }}
data:
  settings.json: | {{- include "fleethealth.serverSettings" . | nindent 4 }}

{{- $roles := list "gateway" "scanner" "triage" "controller" "api" }}
{{- if dig "monitoring" "remote_write_url" "" .Values.settings }}
{{- $roles = append $roles "metrics" }}
{{- end }}
{{- range $role := $roles }}
{{- $it := dict "root" $ "role" $role }}
{{- $own := get $.Values $role }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "fleethealth.metadata" $it | nindent 2 }}
spec:
  replicas: {{ $own.replicas }}
  progressDeadlineSeconds: 1900
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- include "fleethealth.labels" $it | nindent 6 }}
  template: {{- include "fleethealth.pod" $it | nindent 4 }}
{{- if gt (int $own.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "fleethealth.metadata" $it | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "fleethealth.labels" $it | nindent 6 }}
{{- end }}
{{- with $own.serviceType }}
---
apiVersion: v1
kind: Service
metadata: {{- include "fleethealth.metadata" $it | nindent 2 }}
spec:
  type: {{ . }}
  selector: {{- include "fleethealth.labels" $it | nindent 4 }}
  ports: [{name: http, port: 8470, targetPort: http}]
{{- end }}
{{- end }}
