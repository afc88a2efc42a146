"""Decides which containers' logs are read, by flags and by annotations."""

import contextlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from afterpod.loglines import Origin
from afterpod.runtime.settings import setting

STREAMS = ("stdout", "stderr")
# Messages of `excluded` gaps that both readers use.
OWN_OUTPUT = "it is afterpod's own output"
ANNOTATED = "it is excluded by the pod's fluentbit.io/exclude annotation"

_MOUNTS = Path("/proc/self/mountinfo")
# Kubelet mounts these two files from a folder named after the pod's uid.
_OWN_POD = re.compile(
    r"/pods/([0-9a-f-]{32,36})/(?:etc-hosts /etc/hosts|containers/\S+ /dev/termination-log) "
)
_TRUE = ("true", "on", "yes")
_PATTERN = re.compile(r"[a-z0-9.*?!\[\]-]+(/[a-z0-9.*?!\[\]-]+){0,2}")


def _pattern(text: str) -> str:
    if not _PATTERN.fullmatch(text):
        raise ValueError(f"{text!r} is not NAMESPACE[/POD[/CONTAINER]], such as 'team-*/train-*'")
    return text


@dataclass(frozen=True)
class ContainerFilterSettings:
    include_pods: tuple[str, ...] = setting(
        (), "Read only the logs of NAMESPACE[/POD[/CONTAINER]]; * is a wildcard.", "GLOB", _pattern
    )
    exclude_pods: tuple[str, ...] = setting(
        (), "Do not read the logs of NAMESPACE[/POD[/CONTAINER]].", "GLOB", _pattern, adds_up=True
    )


def pod_uid_in(mountinfo: str) -> str | None:
    """Find the uid of the pod that this process runs in."""
    found = _OWN_POD.search(mountinfo)
    return found and found[1]


def is_own_output(file: os.stat_result) -> bool:
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            if os.path.samestat(file, os.fstat(descriptor)):
                return True
    return False


class ContainerFilter:
    """Filters by name and uid alone, so that an excluded container's files are never opened."""

    def __init__(self, settings: ContainerFilterSettings, namespaces: tuple[str, ...] = ()) -> None:
        # --api-logs also runs on macOS, which has no /proc and is in no pod.
        self.own_uid = pod_uid_in(_MOUNTS.read_text(errors="replace")) if _MOUNTS.exists() else None
        self._settings, self._namespaces = settings, namespaces

    def wants(self, origin: Origin) -> bool:
        return self.why_excluded(origin) is None

    def why_excluded(self, origin: Origin) -> str | None:
        def matches(pattern: str) -> bool:
            names = origin.namespace, origin.pod or "", origin.container or ""
            return all(map(fnmatchcase, names, pattern.split("/")))

        if self._namespaces and origin.namespace not in self._namespaces:
            return "it is excluded by --namespace"
        if origin.uid == self.own_uid:
            return OWN_OUTPUT
        if any(map(matches, self._settings.exclude_pods)):
            return "it is excluded by --exclude-pods"
        if self._settings.include_pods and not any(map(matches, self._settings.include_pods)):
            return "it is excluded by --include-pods"
        return None


def excluded_streams(annotations: Mapping[str, str], container: str) -> frozenset[str]:
    """Apply `fluentbit.io/exclude[_STREAM][-CONTAINER]`. The most specific annotation wins."""

    def is_excluded(stream: str) -> bool:
        for suffix in (f"_{stream}-{container}", f"-{container}", f"_{stream}", ""):
            if (value := annotations.get(f"fluentbit.io/exclude{suffix}")) is not None:
                return value.lower() in _TRUE
        return False

    return frozenset(filter(is_excluded, STREAMS))
