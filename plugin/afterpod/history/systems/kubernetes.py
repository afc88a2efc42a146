"""Kubernetes' own controllers, and the rows for any owner that no other system claims.

https://github.com/kubernetes/api/blob/v0.36.3/batch/v1/types.go
https://github.com/kubernetes/kubernetes/blob/v1.35.2/pkg/controller/controller_utils.go
https://github.com/kubernetes/kubernetes/blob/815c3d8f70473678341a03abc0a6fb7bab000d3c/pkg/controller/job/job_controller.go
"""

from afterpod.history.systems.definitions import COMPLETION_INDEX, System, named_by_owner

# Containers that are added to any system's pods to serve the user's own, and do not end by
# themselves.
COMMON_HELPERS = (
    r"(.*-)?(proxy|sidecar)(-.*)?|envoy|daprd|dind|vault-agent|fluent-?(bit|d)|filebeat"
    r"|otc-container|otel-collector"
)

SERVICES = System(
    kinds=["deployment", "replicaset", "statefulset", "daemonset"],
    aliases={"deploy": "deployment", "rs": "replicaset", "sts": "statefulset", "ds": "daemonset"},
    workloads=[
        {
            "kind": "deployment",
            "owner": "apps/ReplicaSet",
            "when": ["label:pod-template-hash", "owner-name ~ .+-[bcdf4-9]{8,10}"],
            "name": "owner-name ~ (.+)-[^-]+",
        },
        named_by_owner("deployment", "Deployment"),
    ],
    is_service=True,
)

JOBS = System(
    aliases={"cj": "cronjob", "po": "pod", "no": "node"},
    workloads=[
        {
            "kind": "job",
            "owner": "batch/Job",
            "name": ["owner-name", "label:batch.kubernetes.io/job-name"],
            "uid": ["owner-uid", "label:batch.kubernetes.io/controller-uid"],
            "index": COMPLETION_INDEX,
            "attempt": "annotation:batch.kubernetes.io/job-index-failure-count",
        },
        {
            "kind": "owner-kind",
            "owner": "(?!/Node$).*",  # a static pod is no workload
            "name": "owner-name",
            "uid": "owner-uid",
            "index": "label:apps.kubernetes.io/pod-index",
        },
    ],
    events={
        r"\w+ FailedCreate:": "blocked",
        "Job Completed:": "succeeded",
        "Job (BackoffLimitExceeded|DeadlineExceeded|PodFailurePolicy):": "failed",
        "Job (MaxFailedIndexesExceeded|FailedIndexes):": "failed",
        r"\w*Job Suspended:": "suspended",
        r"\w*Job Resumed:": "running",
    },
    refinements=[
        ("failed", r"\w*DeadlineExceeded:", "timed-out"),
        ("failed", r"BackoffLimitExceeded\b", "gave-up"),
        ("failed", '.*" is forbidden: ', "refused"),
    ],
)
