"""Which workload a pod belongs to, named as a user would type it.

One ordered table: the first row that gives a kind and a name wins, so systems that build on Jobs
come before the plain Job. A row sees the pod alone, so a node's writer agrees with the cluster's.
`workload_rules` defines the syntax of the rows.
"""

import re
from dataclasses import dataclass
from typing import Any

import msgspec

from afterpod.history.objects import (
    TYPES,
    JobObject,
    Metadata,
    Object,
    ObjectReference,
    OwnerObject,
)
from afterpod.history.owner_kinds import BUILT_IN, OwnerKind, parse_owner_kind
from afterpod.history.workload_rules import Membership, Rule, parse_rule, rule_from
from afterpod.runtime.settings import setting

# A TrainJob makes a JobSet of its own name, and a SparkApplication a Spark application.
KIND_ALIASES = {"trainjob": "jobset", "sparkapplication": "spark"}
# Their pods do not know their uids.
_WITHOUT_UID = {*KIND_ALIASES, "deployment", "leaderworkerset"}

_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_COMPLETION_INDEX = "annotation:batch.kubernetes.io/job-completion-index"
# Before 0.34: exp-N-trial-N-<rank>-<task id>.<attempt>-<two words>
_DETERMINED_TRIAL = r"exp-\d+-trial-\d+"
_DETERMINED_TASK = [
    "label:determined.ai/task_id",
    rf"label:determined ~ (.*{_UUID})(?:\.\d+)?",
    rf"pod-name ~ {_DETERMINED_TRIAL}-\d+-((?:\d+\.)?{_UUID})\.\d+-.*",
]

Row = dict[str, str | list[str]]


def _labels_or_annotations(*keys: str) -> list[str]:
    """For systems that set a label, an annotation or both, depending on their version."""
    return [f"{place}:{key}" for key in keys for place in ("label", "annotation")]


def _labels(*keys: str) -> list[str]:
    return [f"label:{key}" for key in keys]


_CLEARML: Row = {"kind": "clearml", "owner": "batch/Job", "uid": ["owner-uid", "pod-uid"]}
_KUBEFLOW: Row = {
    "owner": r"kubeflow\.org/\w+Job",
    "uid": "owner-uid",
    "role": _labels(
        "training.kubeflow.org/replica-type",
        "replica-type",
        "tf-replica-type",
        "pytorch-replica-type",
        "training.kubeflow.org/job-role",
        "job-role",
        "tf-job-role",
    ),
    "index": _labels(
        "training.kubeflow.org/replica-index",
        "replica-index",
        "tf-replica-index",
        "pytorch-replica-index",
    ),
}
_JOBSET: Row = {
    "kind": "jobset",
    "name": _labels_or_annotations("jobset.sigs.k8s.io/jobset-name"),
    "uid": "label:jobset.sigs.k8s.io/jobset-uid",
    "role": _labels_or_annotations("jobset.sigs.k8s.io/replicatedjob-name"),
    "attempt": _labels_or_annotations("jobset.sigs.k8s.io/restart-attempt"),
}
_JOB_INDEX = _labels_or_annotations("jobset.sigs.k8s.io/job-index")
_TEKTON: Row = {
    "role": _labels("tekton.dev/pipelineTask", "tekton.dev/task"),
    "attempt": r"pod-name ~ .*-retry(\d+)",
}

TABLE: list[Row] = [
    {
        **_CLEARML,
        "name": [
            "label:clearml-task-id",
            "owner-name ~ clearml-id-(.+)",
            "pod-name ~ clearml-id-(.+)",
        ],
    },
    {  # an agent with a prefix of its own
        **_CLEARML,
        "when": _labels("CLEARML", "clearml-agent-queue"),
        "name": ["owner-name ~ .*([0-9a-f]{32})", "pod-name ~ .*([0-9a-f]{32})"],
    },
    {
        "kind": "determined",
        "name": _DETERMINED_TASK,
        "uid": _DETERMINED_TASK,  # a task id is never used again
        "role": "label:determined.ai/task_type",
        "index": [rf"pod-name ~ {_DETERMINED_TRIAL}-(?:rank-)?(\d+)-.*", _COMPLETION_INDEX],
        "attempt": [
            r"owner-name ~ .*-attempt-(\d+)",
            r"label:determined.ai/allocation_id ~ .*\.(\d+)",
            r"label:determined ~ .*\.(\d+)",
            rf"pod-name ~ .*{_UUID}\.(\d+)-.*",
        ],
    },
    {**_KUBEFLOW, "kind": "owner-kind", "name": "owner-name"},
    {  # its launcher belongs to a Job
        **_KUBEFLOW,
        "when": "label:training.kubeflow.org/operator-name ~ mpi-operator",
        "kind": "mpijob",
        "name": "label:training.kubeflow.org/job-name",
    },
    {
        **_KUBEFLOW,
        "kind": [r"label:training.kubeflow.org/operator-name ~ (\w+)-controller", "kubeflow"],
        "name": "label:training.kubeflow.org/job-name",
    },
    {**_KUBEFLOW, "kind": "tfjob", "name": _labels("tf-job-name", "tf_job_name")},
    {**_KUBEFLOW, "kind": "pytorchjob", "name": "label:pytorch-job-name"},
    {  # several Jobs in one role: each is a replica
        **_JOBSET,
        "when": "label:jobset.sigs.k8s.io/replicatedjob-replicas ~ (?!1$).+",
        "index": _JOB_INDEX,
    },
    {  # one Job, as Trainer makes it: each of its pods is a replica
        **_JOBSET,
        "index": [f"{_JOB_INDEX[0]} ~ [1-9].*", _COMPLETION_INDEX, *_JOB_INDEX],
    },
    {
        "kind": "vcjob",
        "owner": r"batch\.volcano\.sh/Job",
        "name": ["owner-name", *_labels_or_annotations("volcano.sh/job-name")],
        "uid": "owner-uid",
        "role": _labels_or_annotations("volcano.sh/task-spec"),
        "index": [*_labels_or_annotations("volcano.sh/task-index"), r"pod-name ~ .*-(\d+)"],
        # v1.4 has only the version, which rises with each attempt but can skip numbers.
        "attempt": ["annotation:volcano.sh/job-retry-count", "annotation:volcano.sh/job-version"],
    },
    {
        "kind": "workflow",
        "owner": r"argoproj\.io/Workflow",
        "name": ["owner-name", "label:workflows.argoproj.io/workflow"],
        "uid": "owner-uid",
        # The last step of a path such as wf[0].train(0:lr=0.1)(2), without its parameters.
        "role": r"annotation:workflows.argoproj.io/node-name"
        r" ~ (?:[^.()]+(?:\([^()]*\))*\.)*([\w-]+)(?:\([^()]*\))*",
        "attempt": r"annotation:workflows.argoproj.io/node-name ~ .*\((\d+)\)",
    },
    {
        "kind": "airflow",
        "when": _labels("kubernetes_executor", "kubernetes_pod_operator"),
        "name": ["annotation:dag_id", "label:dag_id"],  # the label is cut to 63 characters
        "run": "label:run_id",
        "role": ["annotation:task_id", "label:task_id"],
        "index": _labels_or_annotations("map_index"),
        "attempt": _labels_or_annotations("try_number"),
    },
    {
        "kind": "spark",
        "when": "label:spark-app-selector",
        "name": _labels("sparkoperator.k8s.io/app-name", "spark-app-name", "spark-app-selector"),
        "uid": "label:spark-app-selector",
        "role": "label:spark-role",
        "index": "label:spark-exec-id",
    },
    {  # its leader and its workers are in different StatefulSets
        "kind": "leaderworkerset",
        "name": "label:leaderworkerset.sigs.k8s.io/name",
        "role": "label:leaderworkerset.sigs.k8s.io/group-index",
        "index": "label:leaderworkerset.sigs.k8s.io/worker-index",
    },
    {
        "kind": "raycluster",
        "owner": r"ray\.io/RayCluster",
        "name": ["owner-name", "label:ray.io/cluster"],
        "uid": "owner-uid",
        "role": "label:ray.io/node-type",
        "index": "label:ray.io/worker-group-replica-index",
    },
    {
        **_TEKTON,
        "kind": "pipelinerun",
        "name": "label:tekton.dev/pipelineRun",
        "uid": "label:tekton.dev/pipelineRunUID",
    },
    {
        **_TEKTON,
        "kind": "taskrun",
        "owner": r"tekton\.dev/TaskRun",
        "name": ["owner-name", "label:tekton.dev/taskRun"],
        "uid": ["owner-uid", "label:tekton.dev/taskRunUID"],
    },
    {"kind": "gitlab", "name": "annotation:job.runner.gitlab.com/id", "uid": "pod-uid"},
    {
        "kind": "job",
        "owner": "batch/Job",
        "name": ["owner-name", "label:batch.kubernetes.io/job-name"],
        "uid": ["owner-uid", "label:batch.kubernetes.io/controller-uid"],
        "index": _COMPLETION_INDEX,
        "attempt": "annotation:batch.kubernetes.io/job-index-failure-count",
    },
    {  # the pod does not know its Deployment's uid
        "kind": "deployment",
        "owner": "apps/ReplicaSet",
        "when": ["label:pod-template-hash", "owner-name ~ .+-[bcdf4-9]{8,10}"],
        "name": "owner-name ~ (.+)-[^-]+",
    },
    {
        "kind": "owner-kind",
        "owner": "(?!/Node$).*",  # a static pod is no workload
        "name": "owner-name",
        "uid": "owner-uid",
        "index": "label:apps.kubernetes.io/pod-index",
    },
]

_RULES = tuple(map(rule_from, TABLE))
# Volcano names it after its Job, in newer versions with the uid. `podgroup-<uid>` has no Job.
_POD_GROUP = re.compile(rf"(?!podgroup-{_UUID}$)(.+?)(?:-({_UUID}))?")
# Kueue names a Workload after the kind and name of what it queues.
_KUEUE_WORKLOAD = re.compile(r"(\w*job|jobset)-(.+)-[0-9a-f]{5}")


@dataclass(frozen=True)
class WorkloadSettings:
    workloads: tuple[Rule, ...] = setting(
        (),
        "A rule that recognises a workload, tried before the built-in ones. Easiest as a list "
        "in the config file.",
        "JSON",
        parse_rule,
    )
    owners: tuple[OwnerKind, ...] = setting(
        (),
        "A kind of custom resource whose status is its workload's verdict. Easiest as a list in "
        "the config file.",
        "JSON",
        parse_owner_kind,
    )


def _type_of(reference: ObjectReference) -> str:
    group = (reference.api_version or "").rpartition("/")[0]
    if not reference.api_version and reference.kind == "Job":
        group = "batch"
    return f"{group}/{reference.kind}"


class Workloads:
    def __init__(self, settings: WorkloadSettings | None = None) -> None:
        self._rules = (*(settings.workloads if settings else ()), *_RULES)
        # By GROUP/Kind. A user's row replaces the built-in one.
        self.owner_kinds = {
            row.kind: row for row in (*BUILT_IN, *(settings.owners if settings else ()))
        }

    def owner_kind(self, api_version: str, kind: str) -> OwnerKind | None:
        return self.owner_kinds.get(f"{api_version.rpartition('/')[0]}/{kind}")

    def convert(self, api_version: str, kind: str, content: dict[str, Any]) -> Object | None:
        """Converts a saved object, if it is of a kind that is read. Raises ValidationError."""
        if known := TYPES.get((api_version, kind)):
            converted: Object = msgspec.convert(content, known)
            return converted
        if not self.owner_kind(api_version, kind):
            return None
        typed = {**content, "apiVersion": api_version, "kind": kind}
        return msgspec.json.decode(msgspec.json.encode(typed), type=OwnerObject)

    def of_pod(self, pod: Metadata) -> Membership:
        owner = pod.owner
        owner_type = _type_of(owner) if owner else ""
        for rule in self._rules:
            if membership := rule.apply(pod, owner, owner_type):
                return membership
        return Membership()

    def of_job(self, job: JobObject) -> Membership:
        """The workload that the Job's pods will have."""
        owner = ObjectReference(
            api_version="batch/v1", kind="Job", name=job.metadata.name, uid=job.metadata.uid
        )
        return self._of_pods_under(owner, job.spec.template.metadata)

    def of_object(self, reference: ObjectReference) -> Membership:
        """For an Event about something that is known only by this reference."""
        its_type, kind = _type_of(reference), reference.kind.lower()
        if its_type == "scheduling.volcano.sh/PodGroup" and (
            job := _POD_GROUP.fullmatch(reference.name)
        ):
            return Membership(f"vcjob/{job[1]}", job[2])
        if its_type == "kueue.x-k8s.io/Workload" and (
            job := _KUEUE_WORKLOAD.fullmatch(reference.name)
        ):
            return Membership(f"{KIND_ALIASES.get(job[1], job[1])}/{job[2]}")
        if kind in _WITHOUT_UID:
            return Membership(f"{KIND_ALIASES.get(kind, kind)}/{reference.name}")
        return self._of_pods_under(reference, Metadata())

    def _of_pods_under(self, owner: ObjectReference, template: Metadata) -> Membership:
        pod = Metadata(
            labels=template.labels, annotations=template.annotations, owner_references=[owner]
        )
        return Membership(*self.of_pod(pod)[:2])
