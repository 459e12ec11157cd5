apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "aquaserve.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ toJson .Values.maxUnavailable }}
  selector:
    matchLabels:
      {{- include "aquaserve.selector" . | nindent 6 }}
