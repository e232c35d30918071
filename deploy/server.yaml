# The server. Replace the image, the bucket, the region and the catalog's URL, and create the
# Secret `tabsdata-lab`, as docs/executors.md shows. The pod keeps nothing but a cache.
apiVersion: v1
kind: Namespace
metadata:
  name: tabsdata-lab
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tabsdata-lab
  namespace: tabsdata-lab
  # On EKS, the role that may use the bucket. With EKS Pod Identity, no annotation is needed.
  # annotations:
  #   eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/tabsdata-lab
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tabsdata-lab
  namespace: tabsdata-lab
spec:
  replicas: 1
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: tabsdata-lab
  template:
    metadata:
      labels: *labels
    spec:
      serviceAccountName: tabsdata-lab
      enableServiceLinks: false
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        - name: init
          image: &image registry.example.com/tabsdata-lab:1
          command:
            - tdlab
            - init
            - --storage=s3://example-bucket/lab
            - --storage-option=region=eu-west-1
            - --catalog=postgresql://tdlab@db.example.com/lab?sslmode=require
            - --executor=kubernetes
            - --executor-option=image=$(IMAGE)
            - --executor-option=namespace=tabsdata-lab-runs
            - --executor-option=cpu=1
            - --executor-option=memory=2Gi
          env: &environment
            - {name: IMAGE, value: *image}
            - {name: HOME, value: /tmp}
            - name: TDLAB_KEY
              valueFrom:
                secretKeyRef: {name: tabsdata-lab, key: TDLAB_KEY}
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef: {name: tabsdata-lab, key: PGPASSWORD}
          volumeMounts: &mounts
            - {name: lab, mountPath: /var/lib/tabsdata-lab}
            - {name: scratch, mountPath: /tmp}
          securityContext: &unprivileged
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          resources: &resources
            requests: {cpu: "1", memory: 6Gi, ephemeral-storage: 30Gi}
            limits: {memory: 6Gi}
      containers:
        - name: server
          image: *image
          command: [tdlab, serve, --host, 0.0.0.0, --port, "8420"]
          env: *environment
          ports:
            - {name: http, containerPort: 8420}
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          # Not /health: a restart does not bring the catalog back.
          livenessProbe:
            tcpSocket: {port: http}
            initialDelaySeconds: 30
          volumeMounts: *mounts
          securityContext: *unprivileged
          resources: *resources
      volumes:
        - {name: lab, emptyDir: {}}
        - {name: scratch, emptyDir: {}}
---
# It speaks plain HTTP. Put a load balancer or an ingress with TLS before it.
apiVersion: v1
kind: Service
metadata:
  name: tabsdata-lab
  namespace: tabsdata-lab
spec:
  selector:
    app.kubernetes.io/name: tabsdata-lab
  ports:
    - {name: http, port: 8420, targetPort: http}
