# Downloads the model and calibrates it, once for all pods. Let it finish before starting them: they would hold the
# GPUs that it needs.
apiVersion: batch/v1
kind: Job
metadata:
  name: aquaserve-calibrate
spec:
  backoffLimit: 2
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: calibrate
          image: aquaserve:cuda
          args: [calibrate, --out, $(AQUASERVE_KV_BUNDLE)]
          envFrom:
            - configMapRef: { name: aquaserve }
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: aquaserve, key: hf-token, optional: true }
          resources:
            requests: { cpu: "4", ephemeral-storage: 16Gi } # keys and values wait in /tmp
            limits: { memory: 32Gi, nvidia.com/gpu: 1 }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: shm, mountPath: /dev/shm }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: data, persistentVolumeClaim: { claimName: aquaserve } }
        - { name: shm, emptyDir: { medium: Memory, sizeLimit: 2Gi } }
        - { name: tmp, emptyDir: {} }
