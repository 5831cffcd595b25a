{{- $it := dict "root" . "role" "controller" }}
{{- if and .Values.loads.enabled (include "fleethealth.hasToken" $it) }}
{{- $loads := dig "scheduler" "loads" dict .Values.settings }}
{{- $namespace := $loads.namespace | default "fleethealth-loads" | quote }}
{{- $account := printf "%s-controller" (include "fleethealth.name" .) }}
{{- $role := printf "%s:%s-loads" .Release.Namespace $account | quote }}
{{- $subjects := list (dict "kind" "ServiceAccount" "name" $account "namespace" .Release.Namespace) | toJson }}
{{- if eq $namespace (quote .Release.Namespace) }}
{{- fail "settings.scheduler.loads.namespace must not be the release's: a pod there could mount its secrets" }}
{{- end }}
{{- if and .Values.agent.enabled (eq $namespace (quote .Values.agent.namespace)) }}
{{- fail "agent.namespace must not be the namespace of loads: the controller could run a privileged pod there" }}
{{- end }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ $namespace }}
  labels:
    pod-security.kubernetes.io/enforce: {{ .Values.loads.podSecurity }}
    {{- include "fleethealth.labels" $it | nindent 4 }}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ $loads.priority_class | default "fleethealth-load" | quote }}
  labels: {{- include "fleethealth.labels" $it | nindent 4 }}
value: -2000000000
preemptionPolicy: Never
description: fleethealth's tests, which any other pod preempts.
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $role }}
  namespace: {{ $namespace }}
  labels: {{- include "fleethealth.labels" $it | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, list, delete]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $role }}
  namespace: {{ $namespace }}
  labels: {{- include "fleethealth.labels" $it | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $role }}}
subjects: {{ $subjects }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role }}
  labels: {{- include "fleethealth.labels" $it | nindent 4 }}
rules:
  - {apiGroups: [scheduling.k8s.io], resources: [priorityclasses], verbs: [list]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $role }}
  labels: {{- include "fleethealth.labels" $it | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $role }}}
subjects: {{ $subjects }}
{{- end }}
