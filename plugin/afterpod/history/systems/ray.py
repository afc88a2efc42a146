"""KubeRay. A RayJob's pods name only their RayCluster or their submitter's Job.

https://github.com/ray-project/kuberay/blob/feeaf72facab4881ba2b179248bb67315634e229/ray-operator/controllers/ray/rayjob_controller.go
"""

import re

from afterpod.history.systems.definitions import OwnerKind, System
from afterpod.records import Event, Job, Record, ResultRule

# A generated RayCluster's name begins with at least this much of its RayJob's.
_NAME_PREFIX = 40


def is_made_for(cluster: str, job: str) -> bool:
    """A job can also borrow a cluster that others use."""
    return cluster.startswith(f"{job}-"[:_NAME_PREFIX])


def _cluster_of(record: Record) -> str | None:
    name = record.ray_cluster if isinstance(record, Job) else None
    if isinstance(record, Event) and record.object.kind == "RayJob":
        match = re.fullmatch(r"Created (?:RayCluster|cluster) (?:\S+/)?(\S+)", record.message)
        name = match[1] if match else None
    return f"raycluster/{name}" if name else None


RAY = System(
    kinds=["rayjob"],
    workloads=[
        {
            "kind": "raycluster",
            "owner": r"ray\.io/RayCluster",
            "name": ["owner-name", "label:ray.io/cluster"],
            "uid": "owner-uid",
            "role": "label:ray.io/node-type",
            "index": "label:ray.io/worker-group-replica-index",
        }
    ],
    owners=[
        OwnerKind(
            kind="ray.io/RayJob",
            initial="running",
            phase="jobDeploymentStatus/jobStatus",
            reason="reason",
            message="message",
            time="endTime",
            ray_cluster="rayClusterName",
            states={
                "(Complete|Failed)/STOPPED": "aborted",
                "(Complete|Failed)/FAILED": "crashed",
                "Complete.*": "succeeded",
                "Failed.*": "failed",
                "ValidationFailed.*": "refused",
                "Suspend.*": "suspended",
                "Retrying.*": "restarting",
                "(Initializing|Running|Waiting).*": "running",
            },
        )
    ],
    events={
        r"Ray\w+ (FailedToCreate\w+|RayClusterNotFound):": "blocked",
        "RayCluster InvalidRayCluster(Spec|Metadata):": "blocked",
        "RayJob InvalidRayJob(Spec|Metadata):": "refused",
    },
    refinements=[
        ("failed", "AppFailed:", "crashed"),
        ("crashed", r"\w*DeadlineExceeded:", "timed-out"),
    ],
    results=[
        # Since KubeRay 1.4 the submitter only follows the log: https://github.com/ray-project/kuberay/pull/3216
        ResultRule(
            name="Ray job",
            container="ray-job-submitter",
            owner="RayJob",
            lines={
                "Job '[^']+' succeeded": "succeeded",
                "Job '[^']+' failed": "error",
                "Job '[^']+' was stopped": "deleted",
            },
        )
    ],
    adopter="RayJob",
    child_workload=_cluster_of,
    elastic_role="worker",
)
