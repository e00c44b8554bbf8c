# Three hosts on one PostgreSQL database. They need the secrets `turnhost` and `turnhost-signing-key`.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: turnhost
  namespace: turnhost
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: turnhost
  namespace: turnhost
data:
  config.toml: |
    driver = "kubernetes"
    # Finished threads go too, with their transcripts.
    gc_after = "30d"

    [drivers.kubernetes]
    kind = "kubernetes"
    image = "debian:12"

    [drivers.kubernetes.pod]
    namespace = "turnhost-sandboxes"
    resources.requests = { cpu = "250m", memory = "512Mi" }
    resources.limits = { memory = "2Gi", ephemeral-storage = "10Gi" }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: turnhost
  namespace: turnhost
spec:
  replicas: 3
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels: { app.kubernetes.io/name: turnhost }
  template:
    metadata:
      labels: { app.kubernetes.io/name: turnhost }
    spec:
      serviceAccountName: turnhost
      # A service named turnhost would otherwise add TURNHOST_* variables.
      enableServiceLinks: false
      # A host lets running commands finish, and those have two minutes by default.
      terminationGracePeriodSeconds: 180
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: turnhost }
      containers:
        - name: turnhost
          # Built from ../Containerfile.
          image: registry.example.com/turnhost:0.1.0
          args: [serve, --listen, "0.0.0.0:7717", --max-runs, "32", --hostname, turnhost.turnhost.svc]
          # TURNHOST_STORE, TURNHOST_TOKEN, TURNHOST_MODEL and the provider's key.
          envFrom:
            - secretRef: { name: turnhost }
          env:
            - { name: TURNHOST_SIGNING_KEY, value: /etc/turnhost/signing.key }
          ports:
            - { name: http, containerPort: 7717 }
          startupProbe:
            tcpSocket: { port: http }
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 5
            timeoutSeconds: 3
          # Not /healthz, which fails while the database is down. A restart would not mend that.
          livenessProbe:
            tcpSocket: { port: http }
            periodSeconds: 10
          # Time for the service to stop sending requests here.
          lifecycle:
            preStop:
              exec: { command: [sleep, "5"] }
          # Each live run has a kubectl of its own.
          resources:
            requests: { cpu: 500m, memory: 2Gi, ephemeral-storage: 10Gi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: home, mountPath: /var/lib/turnhost/home }
            - { name: config, mountPath: /var/lib/turnhost/home/config.toml, subPath: config.toml, readOnly: true }
            - { name: signing-key, mountPath: /etc/turnhost, readOnly: true }
      volumes:
        # Workspaces follow their runs through the database.
        - { name: home, emptyDir: {} }
        - { name: config, configMap: { name: turnhost } }
        - { name: signing-key, secret: { secretName: turnhost-signing-key, defaultMode: 0440 } }
---
apiVersion: v1
kind: Service
metadata:
  name: turnhost
  namespace: turnhost
spec:
  selector: { app.kubernetes.io/name: turnhost }
  ports:
    - { name: http, port: 80, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: turnhost
  namespace: turnhost
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: turnhost }
