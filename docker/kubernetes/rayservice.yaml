# In place of serve.yaml, on a cluster with the KubeRay operator. It sends a conversation back to the replica that
# holds it. KubeRay adds the command, the probes, /dev/shm and the Service aquaserve-serve-svc.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: aquaserve
spec:
  serveConfigV2: |
    applications:
      - name: aquaserve
        route_prefix: /
        import_path: aquaserve.cli.ray_service:build
        args:
          flags: --replicas 2
  rayClusterConfig:
    rayVersion: 2.61.0 # the image's, from constraints.txt
    authOptions: { mode: token } # or Ray's own ports would run code for anyone who reaches them
    headGroupSpec:
      rayStartParams: { num-cpus: "0" }
      template:
        spec:
          automountServiceAccountToken: false
          securityContext: &pod-security
            runAsNonRoot: true
            fsGroup: 10001
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: { type: RuntimeDefault }
          containers:
            - name: head
              image: aquaserve:cuda
              # The builder may run on any pod, so all have the settings and the volume.
              envFrom: &settings
                - configMapRef: { name: aquaserve }
              env: &variables
                - name: AQUASERVE_API_KEY
                  valueFrom:
                    secretKeyRef: { name: aquaserve, key: api-key }
                - { name: HF_HUB_OFFLINE, value: "1" }
              resources:
                requests: { cpu: "2" }
                limits: { memory: 8Gi }
              securityContext: &container-security
                allowPrivilegeEscalation: false
                capabilities: { drop: [ALL] }
              volumeMounts: &mounts
                - { name: data, mountPath: /data }
          volumes: &volumes
            - { name: data, persistentVolumeClaim: { claimName: aquaserve } }
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2 # one for each of --replicas
        rayStartParams: {}
        template:
          spec:
            automountServiceAccountToken: false
            securityContext: *pod-security
            tolerations:
              - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
            containers:
              - name: worker
                image: aquaserve:cuda
                envFrom: *settings
                env: *variables
                resources:
                  limits: { cpu: "4", memory: 32Gi, nvidia.com/gpu: 1 }
                securityContext: *container-security
                volumeMounts: *mounts
            volumes: *volumes
