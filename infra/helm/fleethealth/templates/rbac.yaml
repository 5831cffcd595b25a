{{- $modes := include "fleethealth.modesHere" . | fromJsonArray }}
{{- $acts := or (has "cordon" $modes) (has "repair" $modes) }}
{{- range $role := list "controller" "setup" }}
{{- $it := dict "root" $ "role" $role }}
{{- $account := printf "%s-%s" (include "fleethealth.name" $) $role }}
{{- $clusterWide := printf "%s:%s" $.Release.Namespace $account | quote }}
{{- if include "fleethealth.hasToken" $it }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "fleethealth.metadata" $it | nindent 2 }}
automountServiceAccountToken: false
{{- /* A controller that observes or simulates loads its token and makes no call, so it gets no role. */}}
{{- if or $acts (eq $role "setup") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $clusterWide }}
  labels: {{- include "fleethealth.labels" $it | nindent 4 }}
rules:
  {{- if eq $role "setup" }}
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
  {{- else }}
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, patch, delete]}
  - {apiGroups: [""], resources: [pods/eviction, events], verbs: [create]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $clusterWide }}
  labels: {{- include "fleethealth.labels" $it | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $clusterWide }}}
subjects: [{kind: ServiceAccount, name: {{ $account }}, namespace: {{ quote $.Release.Namespace }}}]
{{- end }}
{{- end }}
{{- end }}
