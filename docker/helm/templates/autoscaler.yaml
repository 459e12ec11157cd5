{{- if .Values.autoscaling.enabled }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "aquaserve.metadata" . | nindent 2 }}
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: {{ include "aquaserve.name" . }} }
  {{- with .Values.autoscaling }}
  minReplicas: {{ int .minReplicas }}
  maxReplicas: {{ int .maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: { name: {{ .metric | quote }} }
        target: { type: AverageValue, averageValue: {{ .waitingPerPod | quote }} }
  behavior:
    # An empty queue doesn't say how many pods are spare, so they go one at a time.
    scaleDown:
      stabilizationWindowSeconds: {{ int .scaleDownSeconds }}
      policies:
        - { type: Pods, value: 1, periodSeconds: 300 }
  {{- end }}
{{- end }}
