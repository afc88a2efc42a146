"""Which workload a pod belongs to, named as a user would type it."""

from dataclasses import dataclass
from typing import NamedTuple

from afterpod.history.objects import JobObject, Metadata, ObjectReference


class Membership(NamedTuple):
    workload: str | None = None
    workload_uid: str | None = None
    role: str | None = None
    replica: int | None = None
    attempt: int | None = None


@dataclass(frozen=True)
class WorkloadSettings:
    pass


class Workloads:
    def __init__(self, settings: WorkloadSettings | None = None) -> None:
        self.settings = settings

    def of_pod(self, pod: Metadata) -> Membership:
        owner = pod.owner
        if owner is None or owner.kind == "Node":  # a static pod
            return Membership()
        template_hash = (pod.labels or {}).get("pod-template-hash")
        if owner.kind == "ReplicaSet" and owner.name.endswith(f"-{template_hash}"):
            return Membership(f"deployment/{owner.name.rpartition('-')[0]}")
        index = (pod.annotations or {}).get("batch.kubernetes.io/job-completion-index", "")
        return self.of_object(owner)._replace(replica=int(index) if index.isdecimal() else None)

    def of_job(self, job: JobObject) -> Membership:
        """The workload that the Job's pods will have."""
        return Membership(f"job/{job.metadata.name}", job.metadata.uid)

    def of_object(self, reference: ObjectReference) -> Membership:
        """For an Event about something that is known only by this reference."""
        is_volcano = (reference.api_version or "").startswith("batch.volcano.sh/")
        kind = "vcjob" if is_volcano else reference.kind.lower()
        return Membership(f"{kind}/{reference.name}".lower(), reference.uid)
