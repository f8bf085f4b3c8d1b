{{- define "omni.rules.pipelines" -}}
{{- $own := "[get, list, watch, create, patch, delete]" -}}
- {apiGroups: [omni-operator.dev], resources: [omnipipelines], verbs: [get, list, watch]}
- {apiGroups: [omni-operator.dev], resources: [omnipipelines/status, omnirouters/status, omnistages/status], verbs: [patch]}
- {apiGroups: [omni-operator.dev], resources: [omnirouters, omnistages], verbs: {{ $own }}}
- {apiGroups: [apps], resources: [deployments, controllerrevisions], verbs: {{ $own }}}
- {apiGroups: [""], resources: [configmaps, services], verbs: {{ $own }}}
- {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: {{ $own }}}
- {apiGroups: [autoscaling], resources: [horizontalpodautoscalers], verbs: {{ $own }}}
- {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: {{ $own }}}
- {apiGroups: [gateway.networking.k8s.io], resources: [httproutes], verbs: {{ $own }}}
- {apiGroups: [resource.k8s.io], resources: [resourceclaimtemplates], verbs: {{ $own }}}
- {apiGroups: [""], resources: [pods], verbs: [list, watch]}
- {apiGroups: [""], resources: [events], verbs: [list, create]}
{{- end }}

{{- define "omni.rules.nodes" -}}
- {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
{{- end }}

{{- define "omni.rules.lease" -}}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [omni-operator], verbs: [get, update]}
{{- end }}

{{- $name := include "omni.fullname" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "omni.labels" . | nindent 4 }}
{{- range .Values.watchNamespaces | default (list "") }}
{{- include "omni.grant" (dict "root" $ "account" $name "name" $name "namespace" . "rules" (include "omni.rules.pipelines" $)) }}
{{- end }}
{{- include "omni.grant" (dict "root" $ "account" $name "name" (print $name "-nodes") "namespace" "" "rules" (include "omni.rules.nodes" $)) }}
{{- include "omni.grant" (dict "root" $ "account" $name "name" (print $name "-lease") "namespace" .Release.Namespace "rules" (include "omni.rules.lease" $)) }}
