apiVersion: apps/v1
kind: Deployment
metadata:
  name: counterpoint
spec:
  progressDeadlineSeconds: 2400 # longer than the startup probe allows
  selector:
    matchLabels: { app.kubernetes.io/name: counterpoint }
  template:
    metadata:
      labels: { app.kubernetes.io/name: counterpoint }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      # Otherwise the Service sets COUNTERPOINT_PORT, to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 90 # preStop, the drain, and 20 s to exit
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: counterpoint
          image: counterpoint
          ports:
            - { name: http, containerPort: 8000 }
          envFrom:
            - configMapRef: { name: counterpoint }
          env:
            - name: COUNTERPOINT_API_KEY
              valueFrom:
                secretKeyRef: { name: counterpoint, key: api-key }
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: counterpoint, key: hf-token, optional: true }
          resources: # the thread count and KV cache size are derived from the limits
            requests: { cpu: "4", memory: 12Gi }
            limits: { cpu: "4", memory: 12Gi }
          startupProbe: # allows 30 minutes to download and load the models
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: { path: /ready, port: http }
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            preStop: # keep accepting requests until all proxies have removed this endpoint
              sleep: { seconds: 10 }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: cache, mountPath: /cache }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: cache, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
