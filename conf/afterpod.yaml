# afterpod without Helm, made from conf/chart with its default values by conf/render-manifest:
#
#   kubectl apply -f conf/afterpod-storage.yaml
#   sed 's|registry.invalid|YOUR-REGISTRY|' conf/afterpod.yaml | kubectl apply -f -
#
# `kubectl delete -f` on this file keeps the archive and the keys.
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
    # From anywhere, since no selector can name the API server. Every request is authenticated.
    # By name, so that the old pods stay reachable while an upgrade changes the number.
    - ports: [{port: api}, {port: page}]
    - ports: [{port: 24224}]
      from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: afterpod
              app.kubernetes.io/instance: "afterpod"
---
# Some clusters, such as GKE's, admit critical pods only in a namespace with a quota for them:
# https://kubernetes.io/docs/concepts/policy/resource-quotas/#limit-priority-class-consumption-by-default
apiVersion: v1
kind: ResourceQuota
metadata:
  name: afterpod-critical-pods
  namespace: "afterpod"
  labels:
    app.kubernetes.io/name: afterpod
    app.kubernetes.io/instance: "afterpod"
    app.kubernetes.io/component: archiver
spec:
  hard: {pods: 100k}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: afterpod-front
  namespace: "afterpod"
  labels:
    app.kubernetes.io/name: afterpod
    app.kubernetes.io/instance: "afterpod"
    app.kubernetes.io/component: front
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: afterpod
      app.kubernetes.io/instance: "afterpod"
      app.kubernetes.io/component: front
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
kind: ServiceAccount
metadata:
  name: afterpod-front
  namespace: "afterpod"
  labels:
    app.kubernetes.io/name: afterpod
    app.kubernetes.io/instance: "afterpod"
    app.kubernetes.io/component: front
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
    watch-namespaces: true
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
    emit-tls-from-key: true
    emit-to: afterpod.afterpod.svc:24224
    hold-dir: /var/log/afterpod-held.afterpod.afterpod
    max-age: 3d
    max-size: 5Gi
    metrics: 0.0.0.0:9464
    node-logs: /var/log/pods
    shared-key-file: /etc/afterpod-key/shared-key
    writer-from-node: true
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/component: front
    app.kubernetes.io/instance: afterpod
    app.kubernetes.io/name: afterpod
  name: afterpod.afterpod-apiservice
rules:
  - apiGroups:
    - apiregistration.k8s.io
    resourceNames:
    - v1.archive.afterpod
    resources:
    - apiservices
    verbs:
    - get
    - create
    - patch
    - delete
  - apiGroups:
    - rbac.authorization.k8s.io
    resourceNames:
    - afterpod.afterpod-apiservice
    resources:
    - clusterroles
    verbs:
    - get
  - apiGroups:
    - ""
    resourceNames:
    - afterpod
    resources:
    - namespaces
    verbs:
    - get
    - watch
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
    - tekton.dev
    resources:
    - pipelineruns
    - taskruns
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
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/component: serve
    app.kubernetes.io/instance: afterpod
    app.kubernetes.io/name: afterpod
  name: afterpod.afterpod-serve
rules:
  - apiGroups:
    - authentication.k8s.io
    resources:
    - tokenreviews
    verbs:
    - create
  - apiGroups:
    - authorization.k8s.io
    resources:
    - subjectaccessreviews
    verbs:
    - create
  - apiGroups:
    - ""
    resources:
    - namespaces
    verbs:
    - get
    - list
    - watch
---
# This only gets a request past kube-apiserver. afterpod then requires `get` on `pods/log`.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: afterpod.afterpod-reader
  labels:
    app.kubernetes.io/name: afterpod
    app.kubernetes.io/instance: "afterpod"
    app.kubernetes.io/component: serve
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - {apiGroups: [archive.afterpod], resources: [archivedpods], verbs: [get, list]}
  - {apiGroups: [archive.afterpod], resources: [archivedpods/log, queries/log], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/component: front
    app.kubernetes.io/instance: afterpod
    app.kubernetes.io/name: afterpod
  name: afterpod.afterpod-apiservice
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: afterpod.afterpod-apiservice}
subjects:
  - {kind: ServiceAccount, name: afterpod-front, namespace: "afterpod"}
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
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/component: serve
    app.kubernetes.io/instance: afterpod
    app.kubernetes.io/name: afterpod
  name: afterpod.afterpod-serve
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: afterpod.afterpod-serve}
subjects:
  - {kind: ServiceAccount, name: afterpod, namespace: "afterpod"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/component: front
    app.kubernetes.io/instance: afterpod
    app.kubernetes.io/name: afterpod
  name: afterpod.afterpod-front
  namespace: afterpod
rules:
  - apiGroups:
    - ""
    resources:
    - pods
    verbs:
    - list
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/component: archiver
    app.kubernetes.io/instance: afterpod
    app.kubernetes.io/name: afterpod
  name: afterpod.afterpod-keys
  namespace: afterpod
rules:
  - apiGroups:
    - ""
    resourceNames:
    - afterpod-key
    - afterpod-api-tls
    resources:
    - secrets
    verbs:
    - get
    - create
    - patch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/component: front
    app.kubernetes.io/instance: afterpod
    app.kubernetes.io/name: afterpod
  name: afterpod.afterpod-front-keys
  namespace: afterpod
rules:
  - apiGroups:
    - ""
    resourceNames:
    - afterpod-api-tls
    resources:
    - secrets
    verbs:
    - get
    - create
    - patch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/component: front
    app.kubernetes.io/instance: afterpod
    app.kubernetes.io/name: afterpod
  name: afterpod.afterpod-front
  namespace: afterpod
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: afterpod.afterpod-front}
subjects:
  - {kind: ServiceAccount, name: afterpod-front, namespace: "afterpod"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/component: archiver
    app.kubernetes.io/instance: afterpod
    app.kubernetes.io/name: afterpod
  name: afterpod.afterpod-keys
  namespace: afterpod
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: afterpod.afterpod-keys}
subjects:
  - {kind: ServiceAccount, name: afterpod, namespace: "afterpod"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/component: front
    app.kubernetes.io/instance: afterpod
    app.kubernetes.io/name: afterpod
  name: afterpod.afterpod-front-keys
  namespace: afterpod
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: afterpod.afterpod-front-keys}
subjects:
  - {kind: ServiceAccount, name: afterpod-front, namespace: "afterpod"}
---
# To recognise kube-apiserver by its front-proxy certificate.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: afterpod.afterpod-apiservice
  namespace: kube-system
  labels:
    app.kubernetes.io/name: afterpod
    app.kubernetes.io/instance: "afterpod"
    app.kubernetes.io/component: serve
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: extension-apiserver-authentication-reader}
subjects:
  - {kind: ServiceAccount, name: afterpod-front, namespace: "afterpod"}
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
apiVersion: v1
kind: Service
metadata:
  name: afterpod-api
  namespace: "afterpod"
  labels:
    app.kubernetes.io/name: afterpod
    app.kubernetes.io/instance: "afterpod"
    app.kubernetes.io/component: serve
spec:
  type: ClusterIP
  selector:
    app.kubernetes.io/name: afterpod
    app.kubernetes.io/instance: "afterpod"
    app.kubernetes.io/component: front
  ports:
    - {name: api, port: 443, targetPort: api}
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
        afterpod/configuration: "7db870350caae8c4"
        afterpod/logs-kept-on: archiver
    spec:
      serviceAccountName: afterpod-node
      # A Service named afterpod would otherwise set AFTERPOD_* variables.
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      priorityClassName: system-node-critical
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
          image: "registry.invalid/afterpod:0.2.0"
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
        # Mounted, since the right to create a Secret can get any account's token.
        - name: key
          secret: {secretName: afterpod-key, defaultMode: 288}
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
        afterpod/configuration: "8aaa7d7344158ffe"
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
      initContainers:
        - name: keys
          args:
            - keys
            - --key-secret=afterpod-key
            - --ca-secret=afterpod-api-tls
            - "--host=afterpod-api.afterpod.svc"
          image: "registry.invalid/afterpod:0.2.0"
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
          volumeMounts:
            - {name: key, mountPath: /etc/afterpod-key}
            - {name: tls, mountPath: /etc/afterpod-tls}
      containers:
        - name: afterpod
          # `kubectl afterpod` gives these same flags to doctor.
          args:
            - run
            - --config=/etc/afterpod/run.yaml
            - --archive=/archive
          image: "registry.invalid/afterpod:0.2.0"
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
        - name: serve
          args:
            - serve
            - --archive=/archive
            - "--listen=[::]:10250"
            - --installed-as=afterpod/afterpod
            - --tls-cert=/etc/afterpod-tls/tls.crt
            - --tls-key=/etc/afterpod-tls/tls.key
            - --front-ca=/etc/afterpod-tls/ca.crt
            - --max-queries=32
            - --max-query-cpu=20s
            - --max-query-memory=512Mi
          image: "registry.invalid/afterpod:0.2.0"
          imagePullPolicy: IfNotPresent
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            limits:
              cpu: "2"
              memory: 2Gi
            requests:
              cpu: 50m
              memory: 192Mi
          terminationMessagePolicy: FallbackToLogsOnError
          livenessProbe:
            httpGet: {path: /healthz, port: api, scheme: HTTPS}
            initialDelaySeconds: 30
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          ports:
            - {name: api, containerPort: 10250}
          volumeMounts:
            - {name: archive, mountPath: /archive, readOnly: true}
            - {name: tls, mountPath: /etc/afterpod-tls, readOnly: true}
            - {name: serve-tmp, mountPath: /tmp}
      volumes:
        - name: archive
          persistentVolumeClaim: {claimName: afterpod}
        - name: settings
          configMap: {name: afterpod}
        - name: tmp
          emptyDir: {}
        - name: key
          emptyDir: {medium: Memory}
        - name: tls
          emptyDir: {medium: Memory}
        - name: serve-tmp
          emptyDir: {}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: afterpod-front
  namespace: "afterpod"
  labels:
    app.kubernetes.io/name: afterpod
    app.kubernetes.io/instance: "afterpod"
    app.kubernetes.io/component: front
spec:
  replicas: 2
  # An old front stops only once a new one serves, so a bad upgrade leaves the API up.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 100%, maxUnavailable: 0}
  selector:
    matchLabels:
      app.kubernetes.io/name: afterpod
      app.kubernetes.io/instance: "afterpod"
      app.kubernetes.io/component: front
  template:
    metadata:
      labels:
        app.kubernetes.io/name: afterpod
        app.kubernetes.io/instance: "afterpod"
        app.kubernetes.io/component: front
      annotations:
        afterpod/configuration: "e3b0c44298fc1c14"
        afterpod/logs-kept-on: archiver
        afterpod/api: registered
    spec:
      serviceAccountName: afterpod-front
      # A Service named afterpod would otherwise set AFTERPOD_* variables.
      enableServiceLinks: false
      priorityClassName: system-cluster-critical
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: afterpod
              app.kubernetes.io/instance: "afterpod"
              app.kubernetes.io/component: front
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: keys
          args:
            - keys
            - --ca-secret=afterpod-api-tls
            - "--host=afterpod-api.afterpod.svc"
          image: "registry.invalid/afterpod:0.2.0"
          imagePullPolicy: IfNotPresent
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            requests:
              cpu: 10m
              memory: 128Mi
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: tls, mountPath: /etc/afterpod-tls}
      containers:
        - name: front
          args:
            - front
            - "--listen=[::]:10250"
            - --installed-as=afterpod/afterpod
            - --archiver-port=10250
            - --pod=$(POD)
            - "--api-service={\"apiVersion\":\"apiregistration.k8s.io/v1\",\"kind\":\"APIService\",\"metadata\":{\"labels\":{\"app.kubernetes.io/name\":\"afterpod\"},\"name\":\"v1.archive.afterpod\"},\"spec\":{\"group\":\"archive.afterpod\",\"groupPriorityMinimum\":100,\"service\":{\"name\":\"afterpod-api\",\"namespace\":\"afterpod\",\"port\":443},\"version\":\"v1\",\"versionPriority\":100}}"
            - --api-service-owner=afterpod.afterpod-apiservice
          image: "registry.invalid/afterpod:0.2.0"
          imagePullPolicy: IfNotPresent
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            requests:
              cpu: 10m
              memory: 128Mi
          terminationMessagePolicy: FallbackToLogsOnError
          env:
            - name: POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          readinessProbe:
            httpGet: {path: /healthz, port: api, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: api, scheme: HTTPS}
            initialDelaySeconds: 30
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          ports:
            - {name: api, containerPort: 10250}
          volumeMounts:
            - {name: tls, mountPath: /etc/afterpod-tls, readOnly: true}
      volumes:
        - name: tls
          emptyDir: {medium: Memory}
