{{- if .Values.agent.enabled }}
{{- $agent := .Values.agent }}
{{- $it := dict "root" . "role" "agent" "namespace" $agent.namespace }}
{{- $secrets := $agent.secretMounts }}
{{- range $agent.env }}
{{- $secrets = append $secrets (dig "valueFrom" "secretKeyRef" "name" "" .) }}
{{- end }}
{{- range compact (list .Values.keySecret .Values.tlsSecret) }}
{{- if has . $secrets }}
{{- fail (printf "the Secret %s holds a server's key, which must not reach GPU nodes: take it out of `agent`" .) }}
{{- end }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "fleethealth.metadata" $it | nindent 2 }}
data:
  settings.json: | {{- include "fleethealth.agentSettings" . | nindent 4 }}
{{- if hasPrefix "system-" $agent.priorityClassName }}
---
# GKE admits a pod of a system class only to a namespace that has a quota for that class. This one limits nothing.
apiVersion: v1
kind: ResourceQuota
metadata: {{- include "fleethealth.metadata" $it | nindent 2 }}
spec:
  scopeSelector:
    matchExpressions: [{scopeName: PriorityClass, operator: In, values: [{{ quote $agent.priorityClassName }}]}]
{{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "fleethealth.metadata" $it | nindent 2 }}
spec:
  updateStrategy:
    rollingUpdate: {maxUnavailable: {{ toJson $agent.maxUnavailable }}}
  # The agent listens on no port, so it has no probes. This stops the rollout of one that exits at once.
  minReadySeconds: 30
  selector:
    matchLabels: {{- include "fleethealth.labels" $it | nindent 6 }}
  template:
    metadata:
      labels: {{- include "fleethealth.labels" $it | nindent 8 }}
      annotations:
        checksum/settings: {{ include "fleethealth.agentSettings" . | sha256sum | quote }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30 # a role ends by itself within 20 s
      # The kernel log and NVML name processes by the host's ids, and the agent must know its own among them.
      hostPID: true
      {{- with $agent.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      priorityClassName: {{ quote $agent.priorityClassName }}
      {{- include "fleethealth.pullSecrets" . | nindent 6 }}
      tolerations: [{operator: Exists}]
      nodeSelector: {{ toJson ($agent.nodeSelector | default dict) }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: {{ quote .Values.gpuNodeLabel }}, operator: Exists}
                  # The GPU Operator pauses a driver's users by these labels. Only the second is in every version.
                  {{- range list "client" "device-plugin" }}
                  - key: nvidia.com/gpu.deploy.{{ . }}
                    operator: NotIn
                    values: [paused-for-driver-upgrade, paused-for-mig-change]
                  {{- end }}
      containers:
        - name: agent
          image: {{ quote .Values.image }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          args: [agent]
          env:
            - {name: FLEETHEALTH_CONFIG, value: /etc/fleethealth/settings.json}
            - {name: FLEETHEALTH_AGENT_HOST, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: HOME, value: /state}
            - {name: XDG_CACHE_HOME, value: /state/.cache}
            {{- if $agent.runtimeClassName }}
            # NVML and nvidia-smi for every GPU. Asking for nvidia.com/gpu would take one from jobs.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            {{- else }}
            # NVIDIA's runtime, where it is the default, must keep out: it starts no container while NVML fails.
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
            {{- end }}
            {{- range $agent.env }}
            - {{ toJson . }}
            {{- end }}
          resources: {{ toJson $agent.resources }}
          # No capability lets a container open a host's device, such as /dev/kmsg.
          securityContext: {privileged: true, runAsUser: 0, runAsGroup: 0, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: settings, mountPath: /etc/fleethealth, readOnly: true}
            - {name: token, mountPath: /token, readOnly: true}
            - {name: state, mountPath: /state}
            - {name: tmp, mountPath: /tmp}
            - {name: kmsg, mountPath: /dev/kmsg, readOnly: true}
            # With /proc, /sys and the driver, which the GPU Operator mounts and unmounts while the agent runs.
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            {{- range $index, $secret := $agent.secretMounts }}
            - {name: secret-{{ $index }}, mountPath: {{ print "/secrets/" $secret | quote }}, readOnly: true}
            {{- end }}
      volumes:
        - {name: settings, configMap: {name: {{ include "fleethealth.name" . }}-agent}}
        # The folder and not the file, so that a token replaced by a rename is seen.
        - {name: token, hostPath: {path: {{ quote $agent.tokenFolder }}, type: Directory}}
        - {name: state, hostPath: {path: {{ quote $agent.stateFolder }}, type: DirectoryOrCreate}}
        - {name: tmp, emptyDir: {}}
        - {name: kmsg, hostPath: {path: /dev/kmsg, type: CharDevice}}
        - {name: host, hostPath: {path: /, type: Directory}}
        {{- range $index, $secret := $agent.secretMounts }}
        - {name: secret-{{ $index }}, secret: {secretName: {{ quote $secret }}}}
        {{- end }}
{{- end }}
