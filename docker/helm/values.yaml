# docs/deployment.md explains these.

image:
  repository: aquaserve
  tag: cuda # give each build a tag of its own, or a rollback can't bring the old one back
  pullSecrets: []

model: HuggingFaceTB/SmolLM2-135M-Instruct
revision: "" # a commit, so that every pod and every rollback has the same weights
args: [] # more flags of `aquaserve serve`, such as [--max-model-len, "32768"]
env: [] # more variables, as in a container's spec

# A Secret that you make, with the key api-key and, for a gated model, hf-token.
secretName: aquaserve

replicas: 2 # unless autoscaling is on
tensorParallelSize: 1 # GPUs that share the model in each pod. Above 1, it replaces the limit below.
resources:
  requests: { cpu: "4", ephemeral-storage: 16Gi } # calibration keeps keys and values in /tmp
  limits: { memory: 32Gi, nvidia.com/gpu: 1 }
nodeSelector: {}
affinity: {}
tolerations:
  - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }

startSeconds: 7200 # for a first start's download and calibration
drainSeconds: 600 # for running answers to end. A pod leaves as soon as they have.
maxUnavailable: 1 # pods that a rollout or a node's drain may take at once

autoscaling:
  enabled: false # it needs an adapter that serves the metric to Kubernetes
  minReplicas: 2
  maxReplicas: 8
  metric: vllm_num_requests_waiting
  waitingPerPod: 8
  scaleDownSeconds: 900 # a new pod takes minutes to start, so one is kept this long

# Models and bundles, which all pods share. Uninstalling the chart keeps the volume.
storage:
  existingClaim: ""
  className: ""
  accessMode: ReadWriteMany
  size: 100Gi

# Prompts can be recovered from these pages, so it is off unless you turn it on.
diskCache:
  enabled: false
  size: 16GiB
  maxAge: 24h

service:
  type: ClusterIP
  port: 8000

logFormat: json
otlpTracesEndpoint: ""
