"""Where OpenShift's must-gather and troubleshoot.sh put their files, as patterns of paths.

https://github.com/openshift/oc/blob/6b8e30c5b39aa742147846341a203905e04834f3/pkg/cli/admin/inspect/pod.go
https://github.com/replicatedhq/troubleshoot/blob/5bf008f7d2460b500085eb948ce416a475131f6c/pkg/collect/logs.go
"""

import enum
import re
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import NamedTuple

from afterpod.forward.container_names import NAMESPACE, POD, RESTART, origin_by_pattern
from afterpod.loglines import Origin
from afterpod.records import is_namespace

# Room for troubleshoot's suffixes, which look like part of a name.
_CONTAINER = r"(?P<container>[a-z0-9-]{1,75})"
_GATHERED = rf"/namespaces/{NAMESPACE}/pods/{POD}/{_CONTAINER}/(?P=container)/logs/"

_GATHERED_LOG = re.compile(rf"{_GATHERED}(?P<run>current|previous)(?:\.insecure)?\.log(?:\.gz)?\Z")
_ROTATED_LOG = re.compile(rf"{_GATHERED}rotated/{RESTART}\.log[^/]*\Z")
_SUPPORT_LOG = re.compile(
    rf"/cluster-resources/pods/logs/{NAMESPACE}/{POD}/{_CONTAINER}\.log(?:\.gz)?\Z"
)
# Early versions of troubleshoot saved arrays of objects that do not name their kind.
_SUPPORT_LIST = re.compile(r"/cluster-resources/(pods|events|jobs)/[a-z0-9-]+\.json\Z")
_KINDS = {"pods": ("v1", "Pod"), "events": ("v1", "Event"), "jobs": ("batch/v1", "Job")}

_ROOT = re.compile(
    r"(.*)/(?:cluster-resources/(?:pods|events|nodes\.json)|cluster-scoped-resources/"
    r"|namespaces/[a-z0-9-]+/(?:core/[a-z]+\.yaml|pods/[^/]+/[^/]))",
    re.DOTALL,
)
_ESSENTIAL = re.compile(
    rf"{_SUPPORT_LIST.pattern}|/namespaces/[^/]+/(?:core/pods|core/events|batch/jobs)\.yaml\Z"
)
# Large or secret, and no ending depends on them.
_UNWANTED = re.compile(
    r"/(?:secrets|configmaps|customresourcedefinitions|custom-resource-definitions)"
    r"(?:\.yaml|\.json|/[^/]+)\Z"
)


class Stamps(enum.Enum):
    """Whether kubelet was asked to put a time before each line."""

    NEVER = enum.auto()
    ALWAYS = enum.auto()
    OPTIONAL = enum.auto()


class BundleLogName(NamedTuple):
    """Which log a collector requested from kubelet."""

    namespace: str
    pod: str
    container: str
    is_previous: bool
    stamps: Stamps


def log_name(place: str) -> BundleLogName | None:
    """Parse the path of a log of plain text. For troubleshoot's, see also `without_suffix`."""
    if match := _GATHERED_LOG.search(place):
        is_previous, stamps = match["run"] == "previous", Stamps.ALWAYS
    elif match := _SUPPORT_LOG.search(place):
        is_previous, stamps = False, Stamps.OPTIONAL
    else:
        return None
    name = BundleLogName(match["namespace"], match["pod"], match["container"], is_previous, stamps)
    return name if is_namespace(name.namespace) else None


def without_suffix(name: BundleLogName, containers: Iterable[str]) -> BundleLogName | None:
    """Interpret troubleshoot's suffixes, unless a container is really named so.

    Returns None for a file that holds the reason why there is no log.
    """
    if name.stamps is not Stamps.OPTIONAL or name.container in containers:
        return name
    if name.container.endswith("-logs-errors"):
        return None
    container = name.container.removesuffix("-previous")
    return name._replace(container=container, is_previous=container != name.container)


def origin_of_rotated(place: str) -> Origin | None:
    """Parse the path of a CRI log file that `--rotated-pod-logs` copied from a node."""
    return origin_by_pattern(_ROTATED_LOG, place)


def implied_kind(place: str) -> tuple[str, str]:
    """The API version and kind of a file's objects, if its path gives them."""
    match = _SUPPORT_LIST.search(place)
    return _KINDS[match[1]] if match else ("", "")


class Bundles:
    """The bundles among some files. Most files of a bundle are not about pods."""

    def __init__(self, places: Iterable[str]) -> None:
        self._roots = {PurePosixPath(m[1] or "/") for place in places if (m := _ROOT.match(place))}

    def is_extra(self, place: str) -> bool:
        """Whether the file is in a bundle, and is not one of its lists of pods, Events or Jobs."""
        is_inside = self._roots and not self._roots.isdisjoint(PurePosixPath(place).parents)
        return bool(is_inside) and not _ESSENTIAL.search(place)

    def is_unwanted(self, place: str) -> bool:
        is_of_a_pod = "/pods/" in place  # which may be named `secrets`
        return bool(_UNWANTED.search(place)) and not is_of_a_pod and self.is_extra(place)
