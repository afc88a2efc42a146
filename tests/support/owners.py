"""Stages the custom resources that own pods."""

import json

from support.scenes import ask, owner


def listed(archive, *args):
    return list(map(json.loads, ask(archive, "ls", *args, "-o", "json").stdout.splitlines()))


class Owner:
    def __init__(self, scene, kind, api_version, name="train", at=0, owned_by=None):
        self.scene, self.reference = scene, owner(kind, name, api_version)
        metadata = {"name": name, "namespace": "ml", "uid": self.reference["uid"]}
        metadata |= {"creationTimestamp": scene.time(at)}
        metadata |= {"ownerReferences": [owned_by] if owned_by else []}
        self._object = {"apiVersion": api_version, "kind": kind, "metadata": metadata}
        scene.see(self._object, at)

    def status(self, at, **status):
        self._object["status"] = status
        self.scene.see(self._object, at)
        return self

    def condition(self, at, name, reason="", message="", status="True"):
        condition = {"type": name, "status": status, "reason": reason, "message": message}
        return self.status(at, conditions=[condition | {"lastTransitionTime": self.scene.time(at)}])

    def event(self, at, reason, message):
        self.scene.event(self.reference, reason, message, at)

    def delete(self, at):
        self.scene.see(self._object, at, deleted=True)

    def pod(self, name, at=0, **options):
        return self.scene.pod(name, at, owned_by=self.reference, **options).start(at + 1)
