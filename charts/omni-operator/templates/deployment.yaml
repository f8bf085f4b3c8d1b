apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "omni.fullname" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "omni.labels" . | nindent 4 }}
    app.kubernetes.io/component: operator
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels:
      {{- include "omni.selectorLabels" . | nindent 6 }}
      app.kubernetes.io/component: operator
  template:
    metadata:
      labels:
        {{- include "omni.selectorLabels" . | nindent 8 }}
        app.kubernetes.io/component: operator
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "omni.fullname" . }}
      {{- include "omni.podSettings" . | nindent 6 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "omni.selectorLabels" . | nindent 14 }}
              app.kubernetes.io/component: operator
      containers:
        - name: operator
          image: {{ include "omni.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [omni-operator, run]
          args:
            - --leader-elect
            - --port=8080
            - --own-namespace=$(POD_NAMESPACE)
            - --worker-image=$(WORKER_IMAGE)
            {{- range $version, $image := .Values.workerImages }}
            - {{ printf "--worker-image-for=%s=%s" $version $image | quote }}
            {{- end }}
            - --router-image=$(ROUTER_IMAGE)
            {{- with include "omni.priorityClass" . }}
            - --priority-class={{ . }}
            {{- end }}
            {{- if not (dig "setUserIds" true (.Values.pipelines | default dict)) }}
            - --no-set-user-ids
            {{- end }}
            {{- range .Values.imagePullSecrets }}
            - --image-pull-secret={{ .name }}
            {{- end }}
            {{- range .Values.watchNamespaces }}
            - --namespace={{ . }}
            {{- end }}
            {{- with .Values.concurrency }}
            - --concurrency={{ . }}
            {{- end }}
          env:
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            {{- /* Variables, so that kustomize's `images` can reach them. */}}
            - name: WORKER_IMAGE
              value: {{ include "omni.workerImage" . | quote }}
            - name: ROUTER_IMAGE
              value: {{ include "omni.image" . | quote }}
          ports:
            - name: metrics
              containerPort: 8080
          startupProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            {{- include "omni.containerSecurityContext" . | nindent 12 }}
