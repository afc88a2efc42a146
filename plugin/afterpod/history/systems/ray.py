"""KubeRay. A RayJob's pods name only their RayCluster or their submitter's Job.

https://github.com/ray-project/kuberay/blob/feeaf72facab4881ba2b179248bb67315634e229/ray-operator/controllers/ray/rayjob_controller.go
"""

from afterpod.history.systems.definitions import OwnerKind, System
from afterpod.records import ResultRule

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
    elastic_role="worker",
)
