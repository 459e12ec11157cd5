# What the Job and the servers share. docs/deployment.md gives the order in which to apply these files.
apiVersion: v1
kind: ConfigMap
metadata:
  name: aquaserve
data:
  AQUASERVE_MODEL: HuggingFaceTB/SmolLM2-135M-Instruct
  AQUASERVE_KV_BUNDLE: /data/bundles/served.safetensors # the Job writes it, and a server without it won't start
  AQUASERVE_KV_CACHE_DIR: /data/pages
  AQUASERVE_TENSOR_PARALLEL_SIZE: "1" # GPUs that share the model. Make each limit of nvidia.com/gpu the same.
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: aquaserve
spec:
  # Pods on several nodes need a storage class that offers this. On one node, ReadWriteOnce will do.
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 100Gi
