"""Plays the controllers of batch systems, which are not run: their owners, marks and Events."""

from datetime import UTC, datetime

from support import manifests

KINDS = {
    "tfjob": ("kubeflow.org/v1", "TFJob"),
    "pytorchjob": ("kubeflow.org/v1", "PyTorchJob"),
    "jobset": ("jobset.x-k8s.io/v1alpha2", "JobSet"),
    "vcjob": ("batch.volcano.sh/v1alpha1", "Job"),
    "podgroup": ("scheduling.volcano.sh/v1beta1", "PodGroup"),
}


def definition(api_version, kind):
    """A CRD that takes any spec and status."""
    group, version = api_version.split("/")
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{plural}.{group}",
            # Required for a group under k8s.io, such as the Spark operator's.
            "annotations": {"api-approved.kubernetes.io": "unapproved, for a test"},
        },
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


def define_kinds(cluster):
    cluster.apply("default", *(definition(*each) for each in KINDS.values()))
    cluster.kubectl("wait", "crd", "--all", "--for=condition=Established", "--timeout=120s")


def create_owner(cluster, namespace, kind, name):
    """Returns a reference to it."""
    api_version, kind = KINDS[kind]
    owner = {"apiVersion": api_version, "kind": kind}
    [uid] = cluster.apply(namespace, {**owner, "metadata": {"name": name}})
    return {**owner, "name": name, "uid": uid}


def owned_pod(owner, name, script, labels, annotations=None):
    metadata = {
        "ownerReferences": [{**owner, "controller": True}],
        "annotations": annotations or {},
    }
    return manifests.pod(name, script, labels=labels, metadata=metadata)


def event(namespace, subject, reason, message, source, type="Warning"):
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": f"{subject['name']}.{reason.lower()}"},
        "involvedObject": {**subject, "namespace": namespace},
        "type": type,
        "reason": reason,
        "message": message,
        "source": {"component": source},
        "count": 1,
        "firstTimestamp": now,
        "lastTimestamp": now,
    }
