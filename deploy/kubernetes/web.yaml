# These serve pages and the API. Their variables are in the Secret "pooldeck"; docs/guides/deployment.md has the steps.
apiVersion: apps/v1
kind: Deployment
metadata: {name: pooldeck, namespace: pooldeck}
spec:
  replicas: 2
  # An older server must not run on a newer database. Tasks carry on meanwhile.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: pooldeck}
  template:
    metadata:
      labels: {app.kubernetes.io/name: pooldeck}
    spec:
      serviceAccountName: pooldeck
      # Or the Service below would set POOLDECK_PORT.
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
            matchLabels: {app.kubernetes.io/name: pooldeck}
      containers:
        - name: server
          image: pooldeck
          env:
            # The ingress speaks TLS.
            - {name: POOLDECK_PLAIN_HTTP, value: "1"}
            - {name: POOLDECK_ROLES, value: web}
            # The server believes X-Forwarded-For from these. Narrow them to the addresses of your ingress controller.
            - {name: FORWARDED_ALLOW_IPS, value: "10.0.0.0/8,100.64.0.0/10,172.16.0.0/12,192.168.0.0/16,fc00::/7"}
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
        # Small files, and parts that cannot go straight to S3, pass through it.
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata: {name: pooldeck, namespace: pooldeck}
spec:
  selector: {app.kubernetes.io/name: pooldeck}
  ports: [{name: http, port: 8600, targetPort: http}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: pooldeck, namespace: pooldeck}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: pooldeck}
