# These schedule jobs and do the background work. They take no requests, so they have no Service.
apiVersion: apps/v1
kind: Deployment
metadata: {name: pooldeck-worker, namespace: pooldeck}
spec:
  replicas: 2
  # An older server must not run on a newer database. Tasks carry on meanwhile.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: pooldeck-worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: pooldeck-worker}
    spec:
      serviceAccountName: pooldeck
      # Or the Service "pooldeck" would set POOLDECK_PORT.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: pooldeck-worker}
      containers:
        - name: server
          image: pooldeck
          env: [{name: POOLDECK_ROLES, value: worker}, {name: POOLDECK_PLAIN_HTTP, value: "1"}]
          envFrom: [{secretRef: {name: pooldeck}}]
          ports: [{name: http, containerPort: 8600}]
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          # No liveness probe: /healthz also fails while PostgreSQL is away, which no restart mends.
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: home, mountPath: /var/lib/pooldeck}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: pooldeck-worker, namespace: pooldeck}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: pooldeck-worker}
