"""Writes the watch stream of one pod and its node by hand, for failures that need a real cloud."""

import copy
import json

from afterpod.runtime import times
from support.scenes import START, ask

NODE = "node-7"


def at(second):
    return times.shifted(START, second)[:19] + "Z"


def running(started=1, restart=0, **fields):
    state = {"running": {"startedAt": at(started)}}
    return {"state": state, "restartCount": restart, "containerID": f"c://{restart}", **fields}


def terminated(code, finished, reason=None, started=1, restart=0, message=None, **fields):
    detail = {
        "exitCode": code,
        "reason": reason or ("Error" if code else "Completed"),
        "message": message,
        "startedAt": at(started),
        "finishedAt": at(finished),
        "containerID": f"c://{restart}",
    }
    return running(started, restart, **fields) | {"state": {"terminated": detail}}


def waiting(reason="ContainerCreating", message=None, after=None):
    """`after` is the `terminated` status of the run before."""
    earlier = after | {"lastState": after["state"]} if after else {}
    return earlier | {"state": {"waiting": {"reason": reason, "message": message}}}


def memory(amount):
    return {"limits": {"memory": amount}}


class Story:
    """Pod `p` in namespace `ml`, with container `main`. Times are seconds from its creation."""

    target = {"target": "p", "namespace": "ml"}  # noqa: RUF012

    def __init__(self, container=None, node=NODE, **spec):
        self.lines = []
        containers = [{"name": "main", **(container or {})}]
        self.pod = {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": "p", "namespace": "ml", "uid": "u", "creationTimestamp": at(0)},
            "spec": {"nodeName": node, "restartPolicy": "Never", "containers": containers, **spec},
            "status": {"phase": "Pending", "conditions": []},
        }

    def _seen(self, second, kind="MODIFIED"):
        self.pod["metadata"]["managedFields"] = [{"time": at(second)}]
        self.lines.append({"type": kind, "object": copy.deepcopy(self.pod)})
        return self

    def status(self, second, container=None, **fields):
        if container:
            fields["containerStatuses"] = [{"name": "main", **container}]
            if "running" in container["state"]:
                fields.setdefault("phase", "Running")
        self.pod["status"] |= fields
        return self._seen(second)

    def condition(self, second, name, reason=None, message=None, status="True", **fields):
        others = [each for each in self.pod["status"]["conditions"] if each["type"] != name]
        new = {"type": name, "status": status, "reason": reason, "message": message}
        conditions = [*others, new | {"lastTransitionTime": at(second)}]
        return self.status(second, conditions=conditions, **fields)

    def resize(self, second, amount):
        self.pod["spec"]["containers"][0]["resources"] = memory(amount)
        return self._seen(second)

    def delete(self, second, exit_code=None):
        """With `exit_code`, kubelet stops the container. Without, nothing answers."""
        self.pod["metadata"] |= {"deletionTimestamp": at(second), "deletionGracePeriodSeconds": 0}
        self._seen(second)
        if exit_code is not None:
            self.event("Killing", second, "Stopping container main", container="main")
            self.status(second + 2, terminated(exit_code, second + 2), phase="Failed")
        return self._seen(second + 2, "DELETED")

    def evict(self, second):
        self.condition(
            second, "DisruptionTarget", "EvictionByEvictionAPI", "Eviction API: evicting"
        )
        return self.delete(second, 143)

    def event(self, reason, second, message="", container=None, count=1, first=None, **options):
        subject = {"kind": "Pod", "name": "p", "namespace": "ml", "uid": "u"}
        if container:
            subject["fieldPath"] = f"spec.containers{{{container}}}"
        event = {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"uid": f"e{len(self.lines)}", "namespace": "ml"},
            "involvedObject": options.get("about", subject),
            "type": options.get("kind", "Normal"),
            "reason": reason,
            "message": message,
            "count": count,
            "firstTimestamp": at(first or second),
            "lastTimestamp": at(second),
        }
        self.lines.append({"type": "ADDED", "object": event})
        return self

    def node(self, reason, second, message="", name=NODE):
        return self.event(reason, second, message, about={"kind": "Node", "name": name})

    def imported(self, folder):
        """Imports the story into a new archive, and returns its path."""
        (folder / "watch.jsonl").write_text("".join(json.dumps(x) + "\n" for x in self.lines))
        ask(folder / "archive", "import", folder / "watch.jsonl")
        return folder / "archive"
