# What afterpod needs of the API server's audit log: refused pods and Jobs, and who deleted one.
# Start kube-apiserver with --audit-policy-file=THIS_FILE --audit-log-path=/var/log/kubernetes/audit.log
# If you have a policy already, add the rule to it, before any rule that leaves these requests out.
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules:
  # Metadata includes the server's reason for a refusal, and never the pod's spec.
  - level: Metadata
    verbs: [create, delete, deletecollection]
    resources:
      - group: ""
        resources: [pods, pods/eviction]
      - group: batch
        resources: [jobs]
