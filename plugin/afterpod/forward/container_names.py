"""Reads a container's identity from its log file's path, or from a name that stands for that."""

import re
from functools import lru_cache

from afterpod.loglines import Origin
from afterpod.records import OTHER, is_namespace

# Longer than any prefix and Kubernetes' longest names together. It keeps the caches small.
_LONGEST_NAME = 1024

NAMESPACE = r"(?P<namespace>[a-z0-9-]{1,63})"
POD = r"(?P<pod>[a-z0-9][a-z0-9.-]{0,252})"
RESTART = r"(?P<restart>[0-9]{1,9})"
_ANY_POD = r"(?P<pod>[a-z0-9.-]{1,253})"
_UNDOTTED_POD = r"(?P<pod>[a-z0-9-]{1,253})"
_UID = r"(?P<uid>[0-9A-Za-z-]{1,64})"
_CONTAINER = r"(?P<container>[a-z0-9-]{1,63})"
_ID = r"(?P<container_id>[0-9a-f]{64})"

_POD_FOLDER = re.compile(
    rf"(?:^|[./]){NAMESPACE}_{_ANY_POD}_{_UID}[./]{_CONTAINER}[./]{RESTART}"
    r"\.log(?:\.[0-9]{8}-[0-9]{6})?(?:\.gz)?\Z"
)
_CONTAINER_LINK = re.compile(
    r"(?:/|(?:^|\.)containers\.)"
    rf"(?P<link>{_ANY_POD}_{NAMESPACE}_(?P<rest>[a-z0-9-]{{1,128}})\.log)(?:\.gz)?\Z"
)
_CONTAINER_AND_ID = re.compile(r"(.+)-([0-9a-f]{64})")
# Kubelet truncates a link's name to this length, which shortens the id.
_LONGEST_LINK = 255
_CONTAINER_AND_SHORT_ID = re.compile(r"(.+)-([0-9a-f]{12,})")

# https://github.com/Mirantis/cri-dockerd/blob/780679eaad46c1e6bc0e9cc61780bbf7f616c8b6/core/naming.go
_DOCKER_NAME = re.compile(
    rf"(?:^|[./])k8s_{_CONTAINER}_{POD}_{NAMESPACE}_{_UID}_{RESTART}(?:_[0-9a-f]{{8}})?(?:[./]|\Z)"
)
# What Fluent Bit's documentation builds with Tag_Regex. A pod's name can have dots, so only a
# known prefix shows where the namespace begins in such a tag.
_KNOWN_PREFIX = r"(?:kube|k8s|kubernetes|k8s_container)\.(?!var\.log\.)"
_TAGS_WITH_ID = (
    _DOCKER_NAME,
    re.compile(rf"^{_KNOWN_PREFIX}{NAMESPACE}\.{POD}\.{_CONTAINER}[.-]{_ID}(?:\.log)?\Z"),
    re.compile(rf"^[\w-]+\.{NAMESPACE}\.{_UNDOTTED_POD}\.{_CONTAINER}\.{_ID}\Z"),
    re.compile(rf"^{_KNOWN_PREFIX}{POD}_{NAMESPACE}_{_CONTAINER}-{_ID}(?:\.log)?\Z"),
)
_TAG_WITHOUT_ID = re.compile(rf"^{_KNOWN_PREFIX}{NAMESPACE}\.{POD}\.{_CONTAINER}\Z")


def origin_of_path(path: str) -> Origin | None:
    """Parse a name under /var/log/pods or /var/log/containers, given as a path or as a tag."""
    return _origin_of_path_end(path[-_LONGEST_NAME:])


@lru_cache(maxsize=8192)
def _origin_of_path_end(path: str) -> Origin | None:
    if origin := origin_by_pattern(_POD_FOLDER, path):
        return origin
    if not (match := _CONTAINER_LINK.search(path)) or not is_namespace(match["namespace"]):
        return None
    is_truncated = len(match["link"]) == _LONGEST_LINK
    pattern = _CONTAINER_AND_SHORT_ID if is_truncated else _CONTAINER_AND_ID
    if named := pattern.fullmatch(match["rest"]):
        return Origin(match["namespace"], match["pod"], container=named[1], container_id=named[2])
    return Origin(match["namespace"], match["pod"]) if is_truncated else None


def origin_of_docker_name(name: str) -> Origin | None:
    """Parse `k8s_CONTAINER_POD_NAMESPACE_UID_RESTART`."""
    return origin_by_pattern(_DOCKER_NAME, name) if len(name) <= _LONGEST_NAME else None


def origin_of_tag(tag: str, has_stream: bool) -> Origin | None:
    """Parse a tag that is not a path.

    `kube.NAMESPACE.POD.CONTAINER` looks like many other tags, so it only counts for a record that
    names its stream, as a container's line does.
    """
    return _origin_of_short_tag(tag, has_stream) if len(tag) <= _LONGEST_NAME else None


@lru_cache(maxsize=8192)
def _origin_of_short_tag(tag: str, has_stream: bool) -> Origin | None:
    patterns = (*_TAGS_WITH_ID, _TAG_WITHOUT_ID) if has_stream else _TAGS_WITH_ID
    return next(filter(None, (origin_by_pattern(pattern, tag) for pattern in patterns)), None)


@lru_cache(maxsize=8192)
def origin_by_pattern(pattern: re.Pattern[str], name: str) -> Origin | None:
    """Search with a pattern whose groups are named after the fields of `Origin`."""
    match = pattern.search(name)
    if not match or not is_namespace(match["namespace"]):
        return None
    parts = match.groupdict()
    restart = parts.pop("restart", None)
    return Origin(**parts, restart=int(restart) if restart else None)


def unplaced(tag: str) -> Origin:
    """The origin of lines that name no pod."""
    return Origin(OTHER, tag=tag)
