{{- define "aquaserve.name" -}}
{{ ternary .Release.Name (printf "%s-aquaserve" .Release.Name) (contains "aquaserve" .Release.Name) | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "aquaserve.selector" -}}
app.kubernetes.io/name: aquaserve
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "aquaserve.metadata" -}}
name: {{ include "aquaserve.name" . }}
labels:
  {{- include "aquaserve.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Helm reads a whole number as a float, and would print a large one as 1e+06. */}}
{{- define "aquaserve.word" -}}
{{ ternary (toJson .) (toString .) (not (kindIs "string" .)) | quote }}
{{- end }}
