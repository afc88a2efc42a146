"""Finds the pods of an installed afterpod, and runs commands in them, through kubectl."""

import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from afterpod.runtime.errors import AfterpodError, UsageError

USUAL_NAMESPACE = "afterpod"
CONTAINER = "afterpod"
_LABEL = "app.kubernetes.io/"


class _Metadata(msgspec.Struct, rename="camel"):
    name: str
    namespace: str
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    deletion_timestamp: str | None = None


class _Container(msgspec.Struct):
    name: str
    args: list[str] = []


class _Spec(msgspec.Struct, rename="camel"):
    containers: list[_Container]
    node_name: str = ""


class _ContainerStatus(msgspec.Struct):
    name: str
    ready: bool = False
    state: dict[str, dict[str, object]] = {}


class _Status(msgspec.Struct, rename="camel"):
    phase: str = ""
    container_statuses: list[_ContainerStatus] = []


class Pod(msgspec.Struct):
    metadata: _Metadata
    spec: _Spec
    status: _Status

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def node(self) -> str:
        return self.spec.node_name

    @property
    def release(self) -> str:
        return f"{self.metadata.namespace}/{self.metadata.labels.get(f'{_LABEL}instance')}"

    @property
    def _own_status(self) -> _ContainerStatus:
        own = (each for each in self.status.container_statuses if each.name == CONTAINER)
        return next(own, _ContainerStatus(CONTAINER))

    @property
    def is_running(self) -> bool:
        return "running" in self._own_status.state

    @property
    def is_ready(self) -> bool:
        return self._own_status.ready

    @property
    def trouble(self) -> str:
        reason = self._own_status.state.get("waiting", {}).get("reason") or self.status.phase
        look = f"kubectl describe pod -n {self.metadata.namespace} {self.name}"
        return f"{self.name} is not running ({reason}): see `{look}`"

    @property
    def run_flags(self) -> list[str]:
        """Those of its `afterpod run`."""
        args = next(each.args for each in self.spec.containers if each.name == CONTAINER)
        return [arg.replace("$(NODE)", self.node) for arg in args[1:]]

    @property
    def archive(self) -> str:
        """The one that it writes."""
        flags = dict(flag.partition("=")[::2] for flag in self.run_flags)
        return flags.get("--archive", "/archive")


class _Pods(msgspec.Struct):
    items: list[Pod]


@dataclass(frozen=True)
class Release:
    kubectl: Sequence[str]  # with the flags that choose the cluster
    archiver: Pod

    @property
    def logs_kept_on(self) -> str:
        """archiver, shared-volume or nodes."""
        return self.archiver.metadata.annotations.get("afterpod/logs-kept-on", "archiver")

    def node_readers(self, node: str | None = None) -> dict[str, Pod]:
        """By node. Of the two that a node has during an upgrade, one that will stay."""
        namespace, _, instance = self.archiver.release.partition("/")
        flags = ["--namespace", namespace]
        flags += [f"--field-selector=spec.nodeName={node}"] if node else []
        pods = _pods(self.kubectl, "node-reader", instance, flags)
        return {pod.node: pod for pod in sorted(pods, key=_fitness) if pod.node}

    def exec_in(self, pod: Pod, command: Sequence[str], *exec_flags: str) -> list[str]:
        """The command line that runs `command` there."""
        if not pod.is_running:
            raise AfterpodError(pod.trouble)
        where = ["--namespace", pod.metadata.namespace, pod.name, "--container", CONTAINER]
        return [*self.kubectl, "exec", "--quiet", *exec_flags, *where, "--", *command]


def _fitness(pod: Pod) -> tuple[bool, bool]:
    return pod.is_running, not pod.metadata.deletion_timestamp


class _ForbiddenError(AfterpodError):
    pass


def _pods(kubectl: Sequence[str], component: str, instance: str, flags: list[str]) -> list[Pod]:
    labels = f"{_LABEL}name=afterpod,{_LABEL}component={component}"
    labels += f",{_LABEL}instance={instance}" if instance else ""
    command = [*kubectl, "get", "pods", *flags, "--selector", labels, "--output=json"]
    done = subprocess.run(command, capture_output=True)
    if done.returncode:
        # Before its own error, kubectl logs each failed attempt.
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        error = _ForbiddenError if "(Forbidden)" in said else AfterpodError
        raise error(f"kubectl cannot list afterpod's pods: {said}")
    return msgspec.json.decode(done.stdout, type=_Pods).items


def find_release(cluster_flags: Sequence[str], chosen: str | None) -> Release:
    """`chosen` is NAMESPACE or NAMESPACE/NAME."""
    if not (program := shutil.which("kubectl")):
        raise AfterpodError("kubectl is not on PATH; to read an archive here, give --archive")
    kubectl = [program, *cluster_flags]
    namespace, _, instance = (chosen or "").partition("/")
    # The narrow places first: most users may not list the pods of all namespaces.
    places = [["--namespace", namespace or USUAL_NAMESPACE]]
    places += [] if namespace else [[], ["--all-namespaces"]]
    refusal = ""
    for place in places:
        try:
            pods = _pods(kubectl, "archiver", instance, place)
        except _ForbiddenError as error:
            refusal = refusal or f"\n{error}"
            continue
        if len(releases := sorted({pod.release for pod in pods})) > 1:
            raise UsageError(f"choose one of {', '.join(releases)} with --release")
        if pods:
            return Release(kubectl, max(pods, key=_fitness))
    raise AfterpodError(
        f"found no afterpod in {chosen or 'this cluster'}: name its namespace with --release, "
        f"or an archive on this machine with --archive{refusal}"
    )
