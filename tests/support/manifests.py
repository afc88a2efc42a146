"""Manifests for the test cluster, whose only image is BusyBox."""

IMAGE = "localhost/busybox:test"

# Outgrows a 32Mi limit. It sleeps first, since an instant OOM kill can show as a plain Error.
OUT_OF_MEMORY = "sleep 1; exec dd if=/dev/zero of=/dev/null bs=200M"


def container(script, name="main", memory=None, **fields):
    limits = {"resources": {"limits": {"memory": memory}}} if memory else {}
    return {"name": name, "image": IMAGE, "command": ["sh", "-c", script], **limits, **fields}


def pod(name, script="true", *, memory=None, labels=None, metadata=None, **spec):
    """Further keywords are fields of the pod's spec, and can replace `containers`."""
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": labels or {}, **(metadata or {})},
        "spec": {
            "containers": [container(script, memory=memory)],
            "restartPolicy": "Never",
            # A shell that is PID 1 ignores SIGTERM, so every deletion would take 30 s.
            "terminationGracePeriodSeconds": 1,
            # Mounting the token is the slowest part of starting a pod.
            "automountServiceAccountToken": False,
            **spec,
        },
    }


def unschedulable_pod(name):
    """Also the cheapest pod to make and delete, since kubelet never hears of it."""
    return pod(name, nodeSelector={"gpu": "none-such"})


def job(template, **spec):
    """A Job that runs the pod `template`, under its name and labels."""
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": template["metadata"],
        "spec": {
            "backoffLimit": 0,
            "template": {
                "metadata": {"labels": template["metadata"]["labels"]},
                "spec": template["spec"],
            },
            **spec,
        },
    }


def rule(resources, verbs="get list watch", group=""):
    """An RBAC rule, from words separated by spaces."""
    return {"apiGroups": [group], "resources": resources.split(), "verbs": verbs.split()}


WATCH_RULES = [rule("pods events"), rule("jobs", group="batch")]


def service_account(name, namespace, rules, cluster_wide=True):
    """The account, its role and the binding between them."""
    role = "ClusterRole" if cluster_wide else "Role"
    rbac = {
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "metadata": {"name": f"{namespace}-{name}"},
    }
    return [
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name}},
        {**rbac, "kind": role, "rules": rules},
        {
            **rbac,
            "kind": f"{role}Binding",
            "roleRef": {"kind": role, "name": rbac["metadata"]["name"]},
            "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": namespace}],
        },
    ]
