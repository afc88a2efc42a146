# docs/deploying.md explains the choices. Write sizes and durations with a unit, or as "0".

image:
  # Required. The image is not published: build docker/Dockerfile and push it to your registry.
  repository: ""
  tag: ""  # the chart's appVersion if empty
  digest: ""  # sha256:…, which then decides what runs
  pullPolicy: IfNotPresent
  pullSecrets: []

# central:  one archiver keeps everything, so one grep covers the cluster.
# per-node: each node reader keeps its node's logs, and the archiver only Events and endings.
shape: central

# Where container logs come from. The per-node shape supports only node-reader.
# node-reader: afterpod on each node. It can confirm that a log is complete.
# fluent-bit:  a Fluent Bit on each node, installed by this chart.
# forward:     your own Fluent Bit or fluentd sends them to the archiver's Service.
# api:         the archiver reads them from the API server, with no access to the nodes.
logs: node-reader

# Only these namespaces, with a Role in each in place of the ClusterRole. Empty means all.
namespaces: []
# Only pods and Jobs with these labels, as for `kubectl -l`. Lines that Fluent sends are all kept.
selector: ""
# A name for the `cluster` field of records.
clusterName: ""
# The custom resources that the archiver may list and watch for their status, by API group. They
# need not be installed. Set a group, or `owners`, to null to grant less.
owners:
  argoproj.io: [workflows]
  batch.volcano.sh: [jobs]
  jobset.x-k8s.io: [jobsets]
  kubeflow.org: [tfjobs, pytorchjobs, mpijobs, xgboostjobs, paddlejobs, jaxjobs, mxjobs]
  kueue.x-k8s.io: [workloads]
  leaderworkerset.x-k8s.io: [leaderworkersets]
  ray.io: [rayjobs]
  scheduling.volcano.sh: [podgroups]
  sparkoperator.k8s.io: [sparkapplications]
  tekton.dev: [pipelineruns, taskruns]
  trainer.kubeflow.org: [trainjobs]
# Files older than this are deleted; "0" keeps them.
maxAge: 90d

serviceAccount:
  # If false, the pods use the existing accounts that are named here.
  create: true
  name: ""  # the release's name if empty
  # For the pods on the nodes. If empty, `name` with `-node` added, or without `create` the same
  # account. A shared one gets no right to Secrets, so there is then no front, and Helm makes the keys.
  nodeName: ""
  annotations: {}
rbac:
  # If false, no roles, bindings or OpenShift constraints are created, and you grant the access.
  # The pods then cannot make their own keys, so Helm makes them, anew at each `helm template`.
  create: true

# Lets OpenShift choose the archiver's user, and gives the pods that use host folders the SELinux
# type spc_t and SecurityContextConstraints of their own.
openshift: false

# The archiver's volume.
storage:
  # claim, or hostPath: a folder on the node named below, to which the archiver is then pinned.
  type: claim
  size: 50Gi
  storageClass: ""  # the cluster's default if empty
  existingClaim: ""
  hostPath: /var/lib/afterpod
  node: ""
  # Per-node shape only: the node readers write to this claim too, which must be ReadWriteMany.
  # Then `size` must cover archiver.maxSize, and nodes.maxSize for each node seen within maxAge.
  shared: false
  # Set the archive folder's owner in an init container that runs as root. Needed on a claim whose
  # driver ignores fsGroup, such as most NFS. This is always done for a hostPath.
  chown: false

archiver:
  # The archiver's size limit on the volume. Keep it under storage.size.
  maxSize: 45Gi
  # The address that the nodes send to, as HOST or [IPv6]. The Service's name if empty.
  host: ""
  port: 24224
  service:
    type: ClusterIP
    annotations: {}
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  seLinuxOptions: {}  # for storage.type=hostPath: see nodes.seLinuxOptions
  # Further flags of `afterpod run`, without their dashes: {plain-days: 7, redact: [a, b]}.
  settings: {}
  env: []
  volumes: []
  volumeMounts: []

# The pod on each node: the node reader, or Fluent Bit.
nodes:
  # Each node reader's size limit: for its archive in the per-node shape, and otherwise for lines
  # that are buffered while the archiver is down.
  maxSize: 5Gi
  # Central shape only: how long a node keeps its copy of a line, once it is sent.
  maxAge: 3d
  # Its state, and its archive unless storage.shared, go in a folder for the release under this one.
  hostPath: /var/lib/afterpod-node
  # The parent of the `pods` log folder. Files are held by hard links, so it must be on their disk.
  # Where /var/log/pods is a bind mount, name the original's parent: on EKS, /mnt/k8s-disks/0.
  logFolder: /var/log
  # With Docker as the runtime, its data-root, usually /var/lib/docker. The logs are in there.
  dockerFolder: ""
  # Mount that folder read-write, to hold Docker's files across a restart of the node reader. Off,
  # since the pod could then change any container on its node.
  holdDockerFiles: false
  # Where SELinux is enforced, only a special type may use the node's logs: {type: spc_t}.
  seLinuxOptions: {}
  # Lets the node reader see that the runtime kept running, so that a container which exits while
  # the reader is down can be complete (docs/log-readers.md). Off, since uid 0 could then signal
  # the host's processes.
  hostPID: false
  # The node's cgroups, mounted read-only to record OOM kills and peak memory. "" leaves them out.
  cgroupFolder: /sys/fs/cgroup
  # How many nodes start their new reader at once in an upgrade.
  maxSurge: 10%
  resources:
    requests: {cpu: 50m, memory: 128Mi}
  nodeSelector: {kubernetes.io/os: linux}
  # Tolerate every taint, including nvidia.com/gpu: a node with no reader loses its logs.
  tolerations:
    - operator: Exists
  affinity: {}
  # So that it runs on a full node, and is not evicted. "" gives it no priority.
  priorityClassName: system-node-critical
  settings: {}
  env: []
  volumes: []
  volumeMounts: []

fluentBit:
  image: cr.fluentbit.io/fluent/fluent-bit:5.1.1
  resources:
    requests: {cpu: 30m, memory: 64Mi}

# The key that senders must know, and with which the node readers encrypt. The archiver makes it at
# its first start, and it is then kept.
sharedKey:
  existingSecret: ""  # with the key under `shared-key`

# The input role: the archiver sends Events and endings to the `forward` input of your Fluent.
emit:
  to: ""  # HOST:PORT
  kinds: ""  # all but `log` and `spec` if empty
  sharedKeySecret: ""  # if that input has a key: a Secret with it under `shared-key`

# The shared web page: docs/web-page.md. It needs `serve`, and HTTPS at the Ingress.
ingress:
  host: ""  # such as afterpod.example.com, which turns the page on
  path: ""  # such as /afterpod, to share the host
  className: ""  # the cluster's default if empty
  tlsSecret: ""  # the Ingress controller's default certificate if empty
  annotations: {}
  # If false, route to the Service whose name ends in -page yourself, as with a Gateway or a Route.
  create: true
  sessionTime: 8h

# Lets each team read its own pods: docs/team-access.md.
serve:
  # true, false, or auto: on, unless `namespaces` is set, rbac.create is false, or the pods on the
  # nodes share the archiver's account.
  enabled: auto
  apiService:
    # Serve through kube-apiserver, for users with a kubeconfig. Only one release of a cluster can.
    enabled: auto
    # Let every user's requests through to afterpod, and not only those with the role `view`. For
    # users who have `get pods/log` from a role of your own. That right is required either way.
    allUsers: false
    annotations: {}  # such as cert-manager.io/inject-ca-from
  # Globs of the namespaces that may read records from before they were created.
  inheritNamespaces: []
  # Show what other clusters have sent to whoever may read all of this cluster's logs.
  allClusters: false
  port: 10250  # kubelet's, which the firewalls of private clusters let the control plane reach
  service:
    type: ClusterIP
    annotations: {}
  # The pods make a CA at the first install, and their certificates at each start.
  tls:
    hosts: []  # names and addresses for `--server`, besides the Service's
    existingSecret: ""  # with tls.crt and tls.key, for the Service whose name ends in -api
    caBundle: ""  # the PEM of that Secret's CA
  maxQueries: 32
  maxQueryCpu: 20s
  maxQueryMemory: 512Mi
  # The limits keep queries from taking the writer's share of the node.
  resources:
    requests: {cpu: 50m, memory: 192Mi}
    limits: {cpu: "2", memory: 2Gi}
  # The stateless pods that take the requests. Queries run in the archiver's pod.
  front:
    replicas: 2
    resources:
      requests: {cpu: 10m, memory: 128Mi}
    nodeSelector: {}  # the archiver's if empty, as are the tolerations
    tolerations: []
    affinity: {}
    priorityClassName: system-cluster-critical

# A message for each job that fails or stays stuck. See docs/notifications.md.
notify:
  existingSecret: ""  # with one [[NAME@]NAMESPACE=]URL a line under `urls`; restart the archiver after a change
  states: [failed, stuck]  # also: succeeded, cancelled
  logText: true  # false leaves the error line, and all else that a pod printed, out of messages
  stuckAfter: 10m

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may send logs, besides the chart's own pods. With `logs: forward` and
  # none named here, anyone who has the key may.
  senders: []
  # Peers that may read metrics. Empty means all.
  scrapers: []

metrics:
  port: 9464
  # A Secret with a bearer token under `token`. Only a scraper that sends it sees namespaces' names.
  tokenSecret: ""
  # These two need the Prometheus Operator.
  podMonitor: false
  prometheusRule: false
  labels: {}  # on both, for your Prometheus to select them by
  # A ConfigMap with the Grafana dashboard, labelled for the sidecar of Grafana's chart.
  dashboard: false

# The user and group of the archiver, and the group of all files.
user: 65532
group: 65532
podLabels: {}
podAnnotations: {}
