# afterpod without Helm: the central shape, with a node reader on each node and a 50Gi claim.
# Made from conf/chart by conf/render-manifest. docs/deploying.md has the steps:
#
#   sed 's|registry.invalid|YOUR-REGISTRY|' conf/afterpod.yaml | kubectl apply -f -
#   kubectl create secret generic afterpod-key -n afterpod \
#       --from-literal=shared-key="$(openssl rand -hex 24)"
#
# `kubectl delete -f` on this file would delete the namespace, and the archive with it.
apiVersion: v1
kind: Namespace
metadata:
  name: afterpod
  labels:
    # For the node reader's hostPath volumes.
    pod-security.kubernetes.io/enforce: privileged
---
# Egress is left open, since no selector can name the API server.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: afterpod
  namespace: "afterpod"
  labels:
    app.kubernetes.io/name: afterpod
    app.kubernetes.io/instance: "afterpod"
    app.kubernetes.io/component: archiver
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: afterpod
      app.kubernetes.io/instance: "afterpod"
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 9464}]
    - ports: [{port: 24224}]
      from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: afterpod
              app.kubernetes.io/instance: "afterpod"
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: afterpod
  namespace: "afterpod"
  labels:
    app.kubernetes.io/name: afterpod
    app.kubernetes.io/instance: "afterpod"
    app.kubernetes.io/component: archiver
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: afterpod-node
  namespace: "afterpod"
  labels:
    app.kubernetes.io/name: afterpod
    app.kubernetes.io/instance: "afterpod"
    app.kubernetes.io/component: node-reader
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: afterpod
  namespace: "afterpod"
  labels:
    app.kubernetes.io/name: afterpod
    app.kubernetes.io/instance: "afterpod"
    app.kubernetes.io/component: archiver
data:
  run.yaml: |
    listen: 0.0.0.0:24224
    max-age: 90d
    max-size: 45Gi
    metrics: 0.0.0.0:9464
    shared-key-file: /etc/afterpod-key/shared-key
    stuck-after: 10m
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: afterpod-node
  namespace: "afterpod"
  labels:
    app.kubernetes.io/name: afterpod
    app.kubernetes.io/instance: "afterpod"
    app.kubernetes.io/component: node-reader
data:
  run.yaml: |
    cgroups: /host-cgroups
    emit-kinds: all
    emit-to: afterpod.afterpod.svc:24224
    hold-dir: /var/log/afterpod-held.afterpod.afterpod
    max-age: 3d
    max-size: 5Gi
    metrics: 0.0.0.0:9464
    node-logs: /var/log/pods
    shared-key-file: /etc/afterpod-key/shared-key
    writer-from-node: true
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: afterpod
  namespace: "afterpod"
  labels:
    app.kubernetes.io/name: afterpod
    app.kubernetes.io/instance: "afterpod"
    app.kubernetes.io/component: archiver
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 50Gi}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/component: archiver
    app.kubernetes.io/instance: afterpod
    app.kubernetes.io/name: afterpod
  name: afterpod.afterpod
rules:
  - apiGroups:
    - ""
    resources:
    - pods
    - events
    verbs:
    - get
    - list
    - watch
  - apiGroups:
    - batch
    resources:
    - jobs
    verbs:
    - get
    - list
    - watch
  - apiGroups:
    - argoproj.io
    resources:
    - workflows
    verbs:
    - list
    - watch
  - apiGroups:
    - batch.volcano.sh
    resources:
    - jobs
    verbs:
    - list
    - watch
  - apiGroups:
    - jobset.x-k8s.io
    resources:
    - jobsets
    verbs:
    - list
    - watch
  - apiGroups:
    - kubeflow.org
    resources:
    - tfjobs
    - pytorchjobs
    - mpijobs
    - xgboostjobs
    - paddlejobs
    - jaxjobs
    - mxjobs
    verbs:
    - list
    - watch
  - apiGroups:
    - kueue.x-k8s.io
    resources:
    - workloads
    verbs:
    - list
    - watch
  - apiGroups:
    - leaderworkerset.x-k8s.io
    resources:
    - leaderworkersets
    verbs:
    - list
    - watch
  - apiGroups:
    - ray.io
    resources:
    - rayjobs
    verbs:
    - list
    - watch
  - apiGroups:
    - scheduling.volcano.sh
    resources:
    - podgroups
    verbs:
    - list
    - watch
  - apiGroups:
    - sparkoperator.k8s.io
    resources:
    - sparkapplications
    verbs:
    - list
    - watch
  - apiGroups:
    - trainer.kubeflow.org
    resources:
    - trainjobs
    verbs:
    - list
    - watch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/component: node-reader
    app.kubernetes.io/instance: afterpod
    app.kubernetes.io/name: afterpod
  name: afterpod.afterpod-node
rules:
  - apiGroups:
    - ""
    resources:
    - pods
    verbs:
    - get
    - list
    - watch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/component: archiver
    app.kubernetes.io/instance: afterpod
    app.kubernetes.io/name: afterpod
  name: afterpod.afterpod
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: afterpod.afterpod}
subjects:
  - {kind: ServiceAccount, name: afterpod, namespace: "afterpod"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/component: node-reader
    app.kubernetes.io/instance: afterpod
    app.kubernetes.io/name: afterpod
  name: afterpod.afterpod-node
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: afterpod.afterpod-node}
subjects:
  - {kind: ServiceAccount, name: afterpod-node, namespace: "afterpod"}
---
apiVersion: v1
kind: Service
metadata:
  name: afterpod
  namespace: "afterpod"
  labels:
    app.kubernetes.io/name: afterpod
    app.kubernetes.io/instance: "afterpod"
    app.kubernetes.io/component: archiver
spec:
  type: ClusterIP
  selector:
    app.kubernetes.io/name: afterpod
    app.kubernetes.io/instance: "afterpod"
    app.kubernetes.io/component: archiver
  ports:
    - {name: forward, port: 24224, targetPort: forward}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: afterpod-node
  namespace: "afterpod"
  labels:
    app.kubernetes.io/name: afterpod
    app.kubernetes.io/instance: "afterpod"
    app.kubernetes.io/component: node-reader
spec:
  # The new reader holds files before the old one is stopped, so that no pod is missed.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 10%, maxUnavailable: 0}
  selector:
    matchLabels:
      app.kubernetes.io/name: afterpod
      app.kubernetes.io/instance: "afterpod"
      app.kubernetes.io/component: node-reader
  template:
    metadata:
      labels:
        app.kubernetes.io/name: afterpod
        app.kubernetes.io/instance: "afterpod"
        app.kubernetes.io/component: node-reader
      annotations:
        afterpod/configuration: "c12fd5f317ffb904"
        afterpod/logs-kept-on: archiver
    spec:
      serviceAccountName: afterpod-node
      # A Service named afterpod would otherwise set AFTERPOD_* variables.
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
      - operator: Exists
      securityContext:
        # Only a file's owner may make a hard link to it. That needs no capability.
        runAsUser: 0
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: afterpod
          args:
            - run
            - --config=/etc/afterpod/run.yaml
            - --archive=/archive
            - --node=$(NODE)
          image: "registry.invalid/afterpod:0.1.0"
          imagePullPolicy: IfNotPresent
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            requests:
              cpu: 50m
              memory: 128Mi
          terminationMessagePolicy: FallbackToLogsOnError
          startupProbe:
            httpGet: {path: /metrics, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          # Not /healthz, which fails on a full disk: a restart would not fix that, and would lose logs.
          livenessProbe:
            httpGet: {path: /metrics, port: metrics}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          env:
            - name: NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          ports:
            - {name: metrics, containerPort: 9464}
          volumeMounts:
            # One writable mount for the logs and the held files: links cannot cross mounts.
            - {name: logs, mountPath: "/var/log"}
            - {name: cgroups, mountPath: /host-cgroups, readOnly: true}
            - {name: host, mountPath: /archive}
            - {name: settings, mountPath: /etc/afterpod, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: key, mountPath: /etc/afterpod-key, readOnly: true}
      volumes:
        - name: logs
          hostPath: {path: "/var/log", type: Directory}
        - name: cgroups
          hostPath: {path: "/sys/fs/cgroup", type: Directory}
        - name: host
          hostPath: {path: "/var/lib/afterpod-node/afterpod.afterpod", type: DirectoryOrCreate}
        - name: settings
          configMap: {name: afterpod-node}
        - name: tmp
          emptyDir: {}
        - name: key
          secret: {secretName: afterpod-key, defaultMode: 256}  # 0400
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: afterpod
  namespace: "afterpod"
  labels:
    app.kubernetes.io/name: afterpod
    app.kubernetes.io/instance: "afterpod"
    app.kubernetes.io/component: archiver
spec:
  replicas: 1
  # One writer at a time. Meanwhile senders keep their lines, and the watches resume afterwards.
  strategy: {type: Recreate}
  selector:
    matchLabels:
      app.kubernetes.io/name: afterpod
      app.kubernetes.io/instance: "afterpod"
      app.kubernetes.io/component: archiver
  template:
    metadata:
      labels:
        app.kubernetes.io/name: afterpod
        app.kubernetes.io/instance: "afterpod"
        app.kubernetes.io/component: archiver
      annotations:
        afterpod/configuration: "65e943d1c007c32b"
        afterpod/logs-kept-on: archiver
    spec:
      serviceAccountName: afterpod
      # A Service named afterpod would otherwise set AFTERPOD_* variables.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        # Otherwise every start would walk the archive and make all of it group-writable.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: afterpod
          # `kubectl afterpod` gives these same flags to doctor.
          args:
            - run
            - --config=/etc/afterpod/run.yaml
            - --archive=/archive
          image: "registry.invalid/afterpod:0.1.0"
          imagePullPolicy: IfNotPresent
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            requests:
              cpu: 100m
              memory: 256Mi
          terminationMessagePolicy: FallbackToLogsOnError
          startupProbe:
            httpGet: {path: /metrics, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          # Not /healthz, which fails on a full disk: a restart would not fix that, and would lose logs.
          livenessProbe:
            httpGet: {path: /metrics, port: metrics}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          env:
            # The archive that `why` and the other query commands read.
            - name: AFTERPOD_ARCHIVE
              value: "/archive"
          ports:
            - {name: metrics, containerPort: 9464}
            - {name: forward, containerPort: 24224}
          volumeMounts:
            - {name: archive, mountPath: /archive}
            - {name: settings, mountPath: /etc/afterpod, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: key, mountPath: /etc/afterpod-key, readOnly: true}
      volumes:
        - name: archive
          persistentVolumeClaim: {claimName: afterpod}
        - name: settings
          configMap: {name: afterpod}
        - name: tmp
          emptyDir: {}
        - name: key
          secret: {secretName: afterpod-key, defaultMode: 288}  # 0440
