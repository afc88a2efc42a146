"""The settings of `afterpod filter`."""

import re
from dataclasses import dataclass
from pathlib import Path

from afterpod.forward.record_encoder import TAG_PREFIX
from afterpod.history.workloads import WorkloadSettings
from afterpod.runtime.errors import UsageError
from afterpod.runtime.health import HealthSettings
from afterpod.runtime.settings import Address, duration, section, setting
from afterpod.sources.audit import is_audit_tag
from afterpod.sources.cluster.tracker import ScopeSettings
from afterpod.transport.kube_api import ClusterSettings
from afterpod.transport.listen_settings import ListenSettings
from afterpod.transport.security import SecuritySettings

_PREFIX = re.compile(r"[\w-]+(\.[\w-]+)*", re.ASCII)
_ON_LOOPBACK = {"localhost": {"127.0.0.1", "::1"}, "0.0.0.0": {"127.0.0.1"}, "::": {"::1"}}


def _format(text: str) -> str:
    if text not in ("json", "msgpack"):
        raise ValueError(f"{text!r} is neither json nor msgpack")
    return text


def _prefix(text: str) -> str:
    prefix = text.removesuffix(".")
    if not _PREFIX.fullmatch(prefix):
        raise ValueError(f"{text!r} is not a tag prefix such as enriched")
    if prefix.partition(".")[0] == TAG_PREFIX or is_audit_tag(f"{prefix}.audit"):
        raise ValueError(f"under {text!r}, an afterpod would take lines for other kinds of record")
    return prefix


def _reaches(target: Address, own: Address) -> bool:
    """Whether `target` is our own address. Every record sent there would be dropped as a loop."""
    if target.path or own.path or target.port != own.port:
        return target == own
    targets, owns = (_ON_LOOPBACK.get(each.host, {each.host}) for each in (target, own))
    return bool(targets & owns)


@dataclass(frozen=True)
class FilterSettings:
    format: str = setting("json", "The format on stdin and stdout.", "json|msgpack", _format)
    listen: ListenSettings = section(ListenSettings, "Forward input")
    emit_to: Address | None = setting(
        None,
        "With --listen, forward the records to this address.",
        "HOST:PORT|unix:PATH",
        Address.parse,
    )
    tag_prefix: str = setting(
        "enriched", "With --listen, add this prefix to each tag.", "TEXT", _prefix
    )
    wait_for_watch: float = setting(
        0.0,
        "At startup, wait up to this long for the list of pods before accepting records.",
        "TIME",
        duration,
    )
    archive: Path | None = setting(None, "Ignored: the filter keeps no archive.", "DIR", Path)
    security: SecuritySettings = section(SecuritySettings, "Forward authentication and TLS")
    cluster: ClusterSettings = section(ClusterSettings, "Cluster")
    scope: ScopeSettings = section(ScopeSettings, "Pods and workloads")
    workloads: WorkloadSettings = section(WorkloadSettings, "Pods and workloads")
    health: HealthSettings = section(HealthSettings, "Monitoring")

    def __post_init__(self) -> None:
        if bool(self.listen.listen) != bool(self.emit_to):
            raise UsageError("--listen and --emit-to go together; with neither, it reads stdin")
        if self.emit_to and any(_reaches(self.emit_to, own) for own in self.listen.listen):
            raise UsageError("--emit-to is the filter's own --listen address")
