# The namespace and the 50Gi claim for afterpod.yaml. Deleting these deletes the archive.
# Made from conf/chart by conf/render-manifest.
apiVersion: v1
kind: Namespace
metadata:
  name: afterpod
  labels:
    # For the node reader's hostPath volumes.
    pod-security.kubernetes.io/enforce: privileged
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
