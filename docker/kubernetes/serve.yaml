apiVersion: apps/v1
kind: Deployment
metadata:
  name: aquaserve
spec:
  replicas: 2
  # An old pod gives up its GPU before a new one asks for it.
  strategy:
    type: RollingUpdate
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  progressDeadlineSeconds: 2400 # the start-up probe's time, and a pull of the image
  selector:
    matchLabels: { app.kubernetes.io/name: aquaserve }
  template:
    metadata:
      labels: { app.kubernetes.io/name: aquaserve }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      terminationGracePeriodSeconds: 45 # longer than preStop and the server's drain together
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: aquaserve
          image: aquaserve:cuda
          args: [serve]
          envFrom:
            - configMapRef: { name: aquaserve }
          env:
            - name: AQUASERVE_API_KEY
              valueFrom:
                secretKeyRef: { name: aquaserve, key: api-key }
            # The weights that the Job calibrated, even if the hub has newer ones.
            - { name: HF_HUB_OFFLINE, value: "1" }
          ports:
            - { name: http, containerPort: 8000 }
          # The port opens once the weights are loaded and the kernels compiled. This allows 30 minutes.
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # SIGTERM closes the port at once, so first let the Service stop sending requests here.
            preStop:
              exec: { command: [sleep, "10"] }
          resources:
            requests: { cpu: "4" }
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
---
apiVersion: v1
kind: Service
metadata:
  name: aquaserve
spec:
  selector: { app.kubernetes.io/name: aquaserve }
  ports:
    - { name: http, port: 8000, targetPort: http }
