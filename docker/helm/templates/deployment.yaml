{{- $preStop := 10 }}
{{- $workers := int .Values.tensorParallelSize }}
{{- $resources := deepCopy .Values.resources }}
{{- if and (gt $workers 1) (dig "limits" "nvidia.com/gpu" 0 $resources) }}
{{- $_ := set $resources.limits "nvidia.com/gpu" $workers }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "aquaserve.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  # An old pod gives up its GPU before a new one asks for it.
  strategy:
    type: RollingUpdate
    rollingUpdate: { maxSurge: 0, maxUnavailable: {{ toJson .Values.maxUnavailable }} }
  progressDeadlineSeconds: {{ add .Values.startSeconds .Values.drainSeconds 600 }}
  selector:
    matchLabels:
      {{- include "aquaserve.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "aquaserve.selector" . | nindent 8 }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      terminationGracePeriodSeconds: {{ add $preStop .Values.drainSeconds 15 }}
      automountServiceAccountToken: false
      enableServiceLinks: false # their variables could be taken for flags
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      affinity: {{ toJson .Values.affinity }}
      tolerations: {{ toJson .Values.tolerations }}
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: aquaserve
          image: {{ printf "%s:%s" .Values.image.repository (toString .Values.image.tag) | quote }}
          args:
            - serve
            {{- range .Values.args }}
            - {{ include "aquaserve.word" . }}
            {{- end }}
          env:
            - { name: AQUASERVE_MODEL, value: {{ required "Name a model." .Values.model | quote }} }
            - { name: AQUASERVE_REVISION, value: {{ .Values.revision | quote }} }
            - { name: AQUASERVE_TENSOR_PARALLEL_SIZE, value: {{ quote $workers }} }
            # With the mode named, a pod is ready only once it is calibrated. One does that, and the others wait for it.
            - { name: AQUASERVE_KV_CACHE, value: adaptive }
            - { name: AQUASERVE_DRAIN_SECONDS, value: {{ int .Values.drainSeconds | quote }} }
            - { name: AQUASERVE_LOG_FORMAT, value: {{ .Values.logFormat | quote }} }
            - { name: AQUASERVE_OTLP_TRACES_ENDPOINT, value: {{ .Values.otlpTracesEndpoint | quote }} }
            {{- if .Values.diskCache.enabled }}
            - { name: AQUASERVE_KV_CACHE_DIR, value: /data/pages }
            - { name: AQUASERVE_KV_CACHE_DIR_BYTES, value: {{ include "aquaserve.word" .Values.diskCache.size }} }
            - { name: AQUASERVE_KV_CACHE_DIR_MAX_AGE, value: {{ include "aquaserve.word" .Values.diskCache.maxAge }} }
            {{- end }}
            - name: AQUASERVE_API_KEY
              valueFrom:
                secretKeyRef: { name: {{ .Values.secretName | quote }}, key: api-key }
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: {{ .Values.secretName | quote }}, key: hf-token, optional: true }
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - { name: http, containerPort: 8000 }
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ max 1 (div .Values.startSeconds 5) }}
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
              exec: { command: [sleep, {{ quote $preStop }}] }
          resources: {{ toJson $resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: shm, mountPath: /dev/shm }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: data
          persistentVolumeClaim:
            claimName: {{ .Values.storage.existingClaim | default (include "aquaserve.name" .) | quote }}
        - { name: shm, emptyDir: { medium: Memory, sizeLimit: 2Gi } }
        - { name: tmp, emptyDir: {} }
