"""Finds the pods of an installed afterpod, and runs commands in them, through kubectl."""

import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from afterpod.doctor.own_pods import items_in, obstacle_of
from afterpod.history.objects import Metadata, PodStatus
from afterpod.query.model import ForbiddenError
from afterpod.runtime.errors import AfterpodError, UsageError

DEFAULT_NAMESPACE = "afterpod"
CONTAINER = "afterpod"
TEAM_ACCESS_HINT = (
    "Team access needs only the role `view` in your own namespace, but this cluster does not serve "
    "it now: an admin can see why with `kubectl afterpod doctor`."
)
_LABEL = "app.kubernetes.io/"


class _SpecContainer(msgspec.Struct):
    name: str
    args: list[str] = []


class _ReleasePodSpec(msgspec.Struct, rename="camel"):
    containers: list[_SpecContainer]
    node_name: str = ""


class ReleasePod(msgspec.Struct):
    metadata: Metadata
    spec: _ReleasePodSpec
    status: PodStatus

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def node(self) -> str:
        return self.spec.node_name

    @property
    def instance(self) -> str:
        return (self.metadata.labels or {}).get(f"{_LABEL}instance", "")

    @property
    def is_archiver(self) -> bool:
        return (self.metadata.labels or {}).get(f"{_LABEL}component") == "archiver"

    @property
    def is_running(self) -> bool:
        return any(c.name == CONTAINER and c.state.running for c in self.status.all_containers)

    @property
    def is_ready(self) -> bool:
        return self.status.condition("Ready", "True") is not None

    @property
    def not_running_message(self) -> str:
        return f"{self.name} is not running: {obstacle_of(self.status) or 'it is starting'}"

    @property
    def run_flags(self) -> list[str]:
        """The flags of its `afterpod run`."""
        args = next(each.args for each in self.spec.containers if each.name == CONTAINER)
        return [arg.replace("$(NODE)", self.node) for arg in args[1:]]

    @property
    def archive(self) -> str:
        """The path of the archive that it writes."""
        flags = dict(flag.partition("=")[::2] for flag in self.run_flags)
        return flags.get("--archive", "/archive")


@dataclass(frozen=True)
class Release:
    kubectl: Sequence[str]  # with the flags that choose the cluster
    archiver: ReleasePod

    @property
    def logs_kept_on(self) -> str:
        """Where logs are stored: `archiver`, `shared-volume` or `nodes`."""
        return (self.archiver.metadata.annotations or {}).get("afterpod/logs-kept-on", "archiver")

    def _own(self, component: str, *flags: str) -> list[ReleasePod]:
        """List the pods of a component. During an upgrade, those that will stay come last."""
        where = ["--namespace", self.archiver.metadata.namespace]
        return _pods(self.kubectl, component, self.archiver.instance, [*where, *flags])

    def node_readers(self, node: str | None = None) -> dict[str, ReleasePod]:
        flags = [f"--field-selector=spec.nodeName={node}"] if node else []
        return {pod.node: pod for pod in self._own("node-reader", *flags) if pod.node}

    def readers_on(self, node: str | None) -> list[ReleasePod]:
        """Find the reader on a node that the user has named, or else on each node."""
        readers = self.node_readers(node)
        if node and not readers:
            raise AfterpodError(f"there is no node reader on a node named {node}")
        return [readers[name] for name in sorted(readers)]

    def get(self, *args: str) -> bytes | None:
        """Run `kubectl get` in the release's namespace. None if it fails, as without the right."""
        where = f"--namespace={self.archiver.metadata.namespace}"
        done = subprocess.run([*self.kubectl, "get", where, *args], capture_output=True)
        return None if done.returncode else done.stdout

    def successor(self, pod: ReleasePod) -> ReleasePod:
        """Find the pod that has this one's job now, as after an upgrade."""
        if not pod.is_archiver:
            return self.node_readers(pod.node).get(pod.node, pod)
        return next(reversed(self._own("archiver")), pod)

    def exec_in(self, pod: ReleasePod, command: Sequence[str], *exec_flags: str) -> list[str]:
        """Build the kubectl command line that runs `command` in the pod."""
        if not pod.is_running:
            raise AfterpodError(pod.not_running_message)
        where = ["--namespace", pod.metadata.namespace, pod.name, "--container", CONTAINER]
        return [*self.kubectl, "exec", "--quiet", *exec_flags, *where, "--", *command]


def _pods(
    kubectl: Sequence[str], component: str, instance: str, flags: list[str]
) -> list[ReleasePod]:
    labels = f"{_LABEL}name=afterpod,{_LABEL}component={component}"
    labels += f",{_LABEL}instance={instance}" if instance else ""
    command = [*kubectl, "get", "pods", *flags, "--selector", labels, "--output=json"]
    done = subprocess.run(command, capture_output=True)
    if done.returncode:
        # Before its own error, kubectl logs each failed attempt.
        message = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        error = ForbiddenError if "(Forbidden)" in message else AfterpodError
        raise error(f"kubectl cannot list afterpod's pods: {message}")
    pods = items_in(done.stdout, ReleasePod)
    return sorted(pods, key=lambda pod: (pod.is_running, not pod.metadata.deletion_timestamp))


def find_release(cluster_flags: Sequence[str], chosen: str | None) -> Release:
    """Find the installed afterpod. `chosen` is NAMESPACE or NAMESPACE/NAME."""
    if not (program := shutil.which("kubectl")):
        raise AfterpodError("kubectl is not on PATH; to read an archive here, give --archive")
    kubectl = [program, *cluster_flags]
    namespace, _, instance = (chosen or "").partition("/")
    # Try single namespaces first: most users may not list the pods of all namespaces.
    scopes = [["--namespace", namespace or DEFAULT_NAMESPACE]]
    scopes += [] if namespace else [[], ["--all-namespaces"]]
    refusal = ""
    for scope in scopes:
        try:
            pods = _pods(kubectl, "archiver", instance, scope)
        except ForbiddenError as error:
            refusal = refusal or f"\n{error}"
            continue
        releases = sorted({f"{pod.metadata.namespace}/{pod.instance}" for pod in pods})
        if len(releases) > 1:
            raise UsageError(f"choose one of {', '.join(releases)} with --release")
        if pods:
            return Release(kubectl, pods[-1])
    if refusal:
        raise AfterpodError(
            f"found no afterpod whose pods you may list.{refusal}\n"
            "If you have rights in its namespace, name that with --release. " + TEAM_ACCESS_HINT
        )
    raise AfterpodError(
        f"found no afterpod in {chosen or 'this cluster'}: name its namespace with --release, "
        "or an archive on this machine with --archive"
    )
