"""Stages pods for the readers' tests: watch objects go through the real history and writer."""

import contextlib
import hashlib
import json
import math
import os
import shutil
import subprocess
import uuid

import pytest
from click.testing import CliRunner

from afterpod.archive import layout
from afterpod.archive.maintain import rewriter
from afterpod.archive.write.batch import Batch
from afterpod.cli.main import afterpod
from afterpod.history.pod_history import History, Policy
from afterpod.loglines import Line, Origin, encode_each
from afterpod.records import CLUSTER, Audit, Gap, Seal
from afterpod.runtime import times
from support.product import AFTERPOD, environment, eventually
from support.replay import observe
from support.writing import opened

START = "2026-01-01T00:00:00.000000000Z"


def program(name):
    if not (path := shutil.which(name)):
        reason = f"{name} is not installed (tests/setup/browser installs it)"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    return path


def ask(archive, *args, status=0, env=None):
    """Runs a reading verb in this process, which saves the start of one."""
    cleared = {name: None for name in os.environ if name.startswith("AFTERPOD_") or "COLOR" in name}
    argv = [*map(str, args), "--archive", str(archive)]
    result = CliRunner().invoke(afterpod, argv, env=cleared | (env or {}), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def compress(root):
    """As the writer does with older logs."""
    with opened(root) as writer:
        for file in list(layout.files(root)):
            if file.family == "logs":
                rewriter.compress(writer, file)
    assert not list(root.glob("*/*.logs.jsonl"))


class Background:
    """A reading verb as a process of its own."""

    def __init__(self, archive, *args):
        self._paths = [archive.with_name(f"{id(self)}.{name}") for name in ("out", "err")]
        with self._paths[0].open("wb") as out, self._paths[1].open("wb") as err:
            argv = [*AFTERPOD, *map(str, args), "--archive", str(archive)]
            self.process = subprocess.Popen(argv, stdout=out, stderr=err, env=environment())

    @property
    def out(self):
        return self._paths[0].read_text()

    @property
    def err(self):
        return self._paths[1].read_text()

    def shows(self, text):
        eventually(lambda: text in self.out + self.err, 60, text)

    def status(self):
        return self.process.wait(90)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        assert "Traceback" not in self.err, self.err


class Scene:
    """Times are seconds from `start`. What was staged reaches the archive at `commit`."""

    def __init__(self, root, writer="main", cluster=None, start=START, **limits):
        self.root, self.cluster, self.start = root, cluster, start
        self.batch = Batch()
        self._history = History(Policy(cluster=cluster))
        self._version = 0
        self._closing = contextlib.ExitStack()
        self.writer = self._closing.enter_context(opened(root, writer, **limits))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.commit()
        self._closing.close()

    def time(self, seconds):
        return times.shifted(self.start, seconds)

    def continue_from(self, earlier):
        """Know the pods and Jobs that another scene has staged, as a restarted writer does."""
        self._history, self._version = earlier._history, earlier._version

    def settle(self):
        self.add(*self._history.settle(math.inf))

    def commit(self):
        self.settle()
        self.writer.commit([self.batch])
        self.batch = Batch()

    def add(self, *records):
        self.batch.add_records(records)

    def see(self, seen, at, deleted=False):
        self._version += 1
        seen["metadata"] |= {
            "resourceVersion": str(self._version),
            "managedFields": [{"time": self.time(at)}],
        }
        line = {"type": "DELETED" if deleted else "MODIFIED", "object": seen}
        self.add(*observe(self._history, line))

    def ask(self, *args, **options):
        self.commit()
        return ask(self.root, *args, **options)

    def why(self, *args):
        return json.loads(self.ask("why", *args, "-o", "json").stdout)

    def logs(self, *args):
        return self.ask("logs", *args).stdout.splitlines()

    def pod(self, name="train", at=0, **options):
        return StagedPod(self, name, at, **options)

    def job(self, name="train", at=0, **options):
        return StagedJob(self, name, at, **options)

    def event(self, about, reason, message, at, kind="Normal", count=1, namespace="ml"):
        uid = hashlib.md5(repr((about, reason, message)).encode()).hexdigest()
        seen = {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"name": uid, "namespace": namespace, "uid": uid},
            "involvedObject": {"namespace": namespace, **about},
            "reason": reason,
            "message": message,
            "type": kind,
            "count": count,
            "lastTimestamp": self.time(at),
        }
        self.see(seen, at)

    def audit(self, verb, code, message, at, **fields):
        fields = {"namespace": "ml", "audit_id": str(uuid.uuid4()), **fields}
        self.add(Audit(time=self.time(at), message=message, verb=verb, code=code, **fields))

    def gap(self, reason, at=0, namespace="ml", **fields):
        message = f"a gap: {reason}"
        self.add(
            Gap(time=self.time(at), namespace=namespace, message=message, reason=reason, **fields)
        )

    def reader_started(self, at=-60, node=None):
        self.gap("reader-started", at, CLUSTER, to=self.time(at), node=node)


def owner(kind, name, api_version="kubeflow.org/v1"):
    uid = str(uuid.uuid4())
    return {"apiVersion": api_version, "kind": kind, "name": name, "uid": uid, "controller": True}


def replica(role, index):
    prefix = "training.kubeflow.org/replica"
    return {f"{prefix}-type": role, f"{prefix}-index": str(index)}


class StagedJob:
    def __init__(self, scene, name, at, namespace="ml", owned_by=None, labels=None, **metadata):
        self.scene, self.namespace, self.labels = scene, namespace, labels
        self.reference = owner("Job", name, "batch/v1")
        self.uid = self.reference["uid"]
        self._object = {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {
                "name": name,
                "namespace": namespace,
                "uid": self.uid,
                "creationTimestamp": scene.time(at),
                "ownerReferences": [owned_by] if owned_by else [],
                **metadata,
            },
            "spec": {"template": {"metadata": {"labels": labels or {}}}},
            "status": {"conditions": []},
        }
        scene.see(self._object, at)

    def pod(self, name, at=0, **options):
        options = {"labels": self.labels, "namespace": self.namespace, **options}
        return self.scene.pod(name, at, owned_by=self.reference, **options)

    def report(self, condition, at, reason=None):
        told = {"type": condition, "status": "True", "reason": reason}
        self._object["status"]["conditions"] += [told | {"lastTransitionTime": self.scene.time(at)}]
        self.scene.see(self._object, at)
        return self

    def delete(self, at):
        self.scene.see(self._object, at, deleted=True)


class StagedPod:
    def __init__(self, scene, name, at, namespace="ml", owned_by=None, node="node-1", **options):
        self.scene, self.name, self.namespace, self.node = scene, name, namespace, node
        self.uid = str(uuid.uuid4())
        self.reference = {"kind": "Pod", "name": name, "uid": self.uid}
        self._statuses = {
            name: {"name": name, "restartCount": 0, "state": {"waiting": {}}}
            for name in options.get("containers", ["main"])
        }
        resources = {"limits": {"memory": "8Gi"}, "requests": options.get("requests", {})}
        self._object = {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {
                "name": name,
                "namespace": namespace,
                "uid": self.uid,
                "creationTimestamp": scene.time(at),
                "labels": options.get("labels"),
                "annotations": options.get("annotations"),
                "ownerReferences": [owned_by] if owned_by else [],
            },
            "spec": {
                "nodeName": node,
                "restartPolicy": options.get("restart_policy", "Never"),
                "containers": [
                    {"name": name, "image": "trainer:1", "resources": resources}
                    for name in self._statuses
                ],
            },
            "status": {"phase": "Pending", "containerStatuses": list(self._statuses.values())},
        }
        scene.see(self._object, at)

    def container_id(self, container="main", restart=0):
        return hashlib.sha256(f"{self.uid}{container}{restart}".encode()).hexdigest()

    def _now(self, at, phase=None):
        self._object["status"]["phase"] = phase or self._object["status"]["phase"]
        self.scene.see(self._object, at)
        return self

    def unschedulable(self, at, message="0/3 nodes are available: 3 Insufficient nvidia.com/gpu."):
        condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
        self._object["status"]["conditions"] = [condition | {"message": message}]
        self.event("FailedScheduling", message, at, "Warning")
        return self._now(at)

    def disrupted(self, reason, message):
        """The condition shows in the pod's next status."""
        condition = {"type": "DisruptionTarget", "status": "True", "reason": reason}
        self._object["status"]["conditions"] = [condition | {"message": message}]
        return self

    def schedule(self, at, node="node-1"):
        self._object["spec"]["nodeName"] = self.node = node
        self._object["status"]["conditions"] = []
        self.event("Scheduled", f"Successfully assigned ml/{self.name} to {node}", at)
        return self._now(at)

    def start(self, at=1, restart=0):
        for name, status in self._statuses.items():
            status["restartCount"] = restart
            status["containerID"] = f"containerd://{self.container_id(name, restart)}"
            status["state"] = {"running": {"startedAt": self.scene.time(at)}}
        return self._now(at, "Running")

    def exit(self, code, at=10, reason=None, message=None, is_final=True, codes=None, only=None):
        for name, status in self._statuses.items():
            if only not in (None, name) or "terminated" in status["state"]:
                continue
            ending = {
                "exitCode": (codes or {}).get(name, code),
                "reason": reason or ("Error" if code else "Completed"),
                "message": message,
                "finishedAt": self.scene.time(at),
            }
            status["state"] = {"terminated": status["state"]["running"] | ending}
        return self._now(at, ("Failed" if code else "Succeeded") if is_final else None)

    def delete(self, at):
        self._object["metadata"]["deletionTimestamp"] = self.scene.time(at)
        self._now(at)
        if "running" in next(iter(self._statuses.values()))["state"]:
            self.exit(143, at + 1)
        self.scene.see(self._object, at, deleted=True)
        return self

    def event(self, reason, message, at, kind="Normal", count=1):
        self.scene.event(self.reference, reason, message, at, kind, count, self.namespace)
        return self

    def prints(self, *texts, at=2, step=0.001, stream="stdout", partial=False, **origin):
        known = {"uid": self.uid, "container": "main", "restart": 0, "cluster": self.scene.cluster}
        lines = [
            Line(self.scene.time(at + number * step), text, stream, partial)
            for number, text in enumerate(texts)
        ]
        self.scene.batch.add_lines(
            encode_each(Origin(self.namespace, self.name, **known | origin), lines)
        )
        return self

    def _identity(self):
        return {"namespace": self.namespace, "pod": self.name, "uid": self.uid}

    def seal(self, lines, restart=0, container="main"):
        run = {"container": container, "restart": restart, "lines": lines}
        self.scene.add(Seal(time=self.scene.time(20), message="sealed", **self._identity(), **run))
        return self

    def gap(self, reason, restart=0):
        self.scene.gap(reason, 20, **self._identity(), container="main", restart=restart)
        return self


def training(scene, workers=64, culprit=37):
    """A PyTorchJob in which one worker runs out of memory, and the others die in its wake."""
    job, pods = owner("PyTorchJob", "llm"), []
    for index in range(workers):
        name = f"llm-worker-{index}"
        pod = scene.pod(name, owned_by=job, node=None, labels=replica("worker", index))
        scene.event(job, "SuccessfulCreatePod", f"Created pod: {name}", 0)
        if index % 8 == 7:
            pod.unschedulable(1)
        placed = 70 if index % 8 == 7 else 2 + index // 8
        pod.schedule(placed, f"gpu-{index // 8}")
        pod.event("Pulling", 'Pulling image "trainer:1"', placed)
        pod.event(
            "Pulled",
            f'Successfully pulled image "trainer:1" in {20 + index % 9}s',
            placed + 20 + index % 9,
        )
        pods.append(pod.start(placed + 21 + index % 9))
        pod.prints(*(f"step {n} loss {1 / (n + 1):.3f}" for n in range(30)), at=110, step=9)
    pods[culprit].exit(137, 400, "OOMKilled")
    for index, pod in enumerate(pods):
        if index != culprit and index % 3:
            pod.prints("RuntimeError: NCCL error: remote process exited", at=399.9).exit(
                1, 400 + index % 20
            )
    scene.event(job, "PyTorchJobFailed", "PyTorchJob llm is failed", 421)
    for pod in pods:
        pod.delete(430)
    return pods
