# Required. Build it from infra/docker/Dockerfile and push it to a registry of your own.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# Required. A Secret that holds keys.json, from `fleethealth token issue`. Only the gateway and the API mount it.
keySecret: ""
# A kubernetes.io/tls Secret for the gateway and the API. Without one, tokens cross the cluster's network in the clear.
tlsSecret: ""

# Agents run on the nodes that have this label, whatever its value, and nothing else of this chart does.
gpuNodeLabel: nvidia.com/gpu.present

# The settings of the server roles, as in docs/settings.md. Listening addresses and ports are the chart's to set.
settings:
  mode: observe
  bootstrap: "" # required
  scheduler: {kind: kubernetes, kubeconfig: in-cluster}
  monitoring: {logs: json} # with remote_write_url, the metrics role runs too

# For every server role and for setup, never for agents. Each role can add to these two lists.
secretMounts: [] # names of Secrets, each mounted at /secrets/NAME
env: [] # as in a container
nodeSelector: {}
tolerations: []
priorityClassName: ""
podAnnotations: {}

# For idle tests and certifications: a namespace, a PriorityClass, and permission to run pods there. See docs/idle-tests.md.
loads:
  enabled: false
  podSecurity: baseline # `privileged` for the host's network or IPC_LOCK; see docs/deployment.md for `restricted`

setup:
  inventoryConfigMap: "" # a ConfigMap of yours
  inventoryKey: inventory.csv # its ending gives the format
  fromScheduler: false
  resources: {requests: {cpu: 100m, memory: 256Mi}}

gateway:
  replicas: 2
  serviceType: ClusterIP
  resources: {requests: {cpu: 250m, memory: 256Mi}}
api:
  replicas: 1
  serviceType: ClusterIP
  resources: {requests: {cpu: 100m, memory: 512Mi}}
scanner:
  replicas: 1
  resources: {requests: {cpu: 250m, memory: 256Mi}}
triage:
  replicas: 1
  resources: {requests: {cpu: 100m, memory: 256Mi}}
controller:
  replicas: 2
  resources: {requests: {cpu: 100m, memory: 512Mi}}
metrics:
  replicas: 1
  resources: {requests: {cpu: 250m, memory: 256Mi}}

agent:
  enabled: true
  # A namespace of yours that admits privileged pods, so that the release's can be `restricted`. "" is the release's.
  # It needs its own copies of imagePullSecrets and of the Secrets that agents use.
  namespace: ""
  # Agents' own settings, such as {ca_file: ..., agent: {gpu_count: 8}}. `url` defaults to this chart's gateway.
  settings:
    monitoring: {logs: json}
  tokenFolder: /etc/fleethealth/agent # on each node, holding that node's token in a file named `token`
  stateFolder: /var/lib/fleethealth
  runtimeClassName: "" # "" finds the driver on the host; `nvidia` takes it from NVIDIA's runtime
  nodeSelector: {} # from GPU Operator 26.7, {nvidia.com/gpu.deploy.client: "true"} has upgrades wait for the agent
  priorityClassName: system-node-critical
  maxUnavailable: 10%
  secretMounts: []
  env: []
  resources: {requests: {cpu: 10m, memory: 64Mi}}
