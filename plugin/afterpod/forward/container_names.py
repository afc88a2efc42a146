"""Reads a container's identity from the names that senders use in place of its log file's path."""

import re
from functools import lru_cache

from afterpod.loglines import Origin
from afterpod.records import is_namespace

# Longer than any prefix and Kubernetes' longest names together. It keeps the caches small.
_LONGEST_NAME = 1024

_NAMESPACE = r"(?P<namespace>[a-z0-9-]{1,63})"
_CONTAINER = r"(?P<container>[a-z0-9-]{1,63})"
_POD = r"(?P<pod>[a-z0-9][a-z0-9.-]{0,252})"
_UNDOTTED_POD = r"(?P<pod>[a-z0-9-]{1,253})"
_ID = r"(?P<container_id>[0-9a-f]{64})"

# https://github.com/Mirantis/cri-dockerd/blob/780679eaad46c1e6bc0e9cc61780bbf7f616c8b6/core/naming.go
_DOCKER_NAME = re.compile(
    rf"(?:^|[./])k8s_{_CONTAINER}_{_POD}_{_NAMESPACE}_(?P<uid>[0-9A-Za-z-]{{1,64}})"
    r"_(?P<restart>[0-9]{1,9})(?:_[0-9a-f]{8})?(?:[./]|\Z)"
)
# What Fluent Bit's documentation builds with Tag_Regex. A pod's name can have dots, so only a
# known prefix shows where the namespace begins in such a tag.
_KNOWN_PREFIX = r"(?:kube|k8s|kubernetes|k8s_container)\.(?!var\.log\.)"
_TAGS_WITH_ID = (
    _DOCKER_NAME,
    re.compile(rf"^{_KNOWN_PREFIX}{_NAMESPACE}\.{_POD}\.{_CONTAINER}[.-]{_ID}(?:\.log)?\Z"),
    re.compile(rf"^[\w-]+\.{_NAMESPACE}\.{_UNDOTTED_POD}\.{_CONTAINER}\.{_ID}\Z"),
    re.compile(rf"^{_KNOWN_PREFIX}{_POD}_{_NAMESPACE}_{_CONTAINER}-{_ID}(?:\.log)?\Z"),
)
_TAG_WITHOUT_ID = re.compile(rf"^{_KNOWN_PREFIX}{_NAMESPACE}\.{_POD}\.{_CONTAINER}\Z")


def origin_of_docker_name(name: str) -> Origin | None:
    """Parse `k8s_CONTAINER_POD_NAMESPACE_UID_RESTART`."""
    return _origin(_DOCKER_NAME, name) if len(name) <= _LONGEST_NAME else None


def origin_of_tag(tag: str, has_stream: bool) -> Origin | None:
    """Parse a tag that is not a path.

    `kube.NAMESPACE.POD.CONTAINER` looks like many other tags, so it only counts for a record that
    names its stream, as a container's line does.
    """
    return _origin_of_short_tag(tag, has_stream) if len(tag) <= _LONGEST_NAME else None


@lru_cache(maxsize=8192)
def _origin_of_short_tag(tag: str, has_stream: bool) -> Origin | None:
    patterns = (*_TAGS_WITH_ID, _TAG_WITHOUT_ID) if has_stream else _TAGS_WITH_ID
    return next(filter(None, (_origin(pattern, tag) for pattern in patterns)), None)


@lru_cache(maxsize=8192)
def _origin(pattern: re.Pattern[str], name: str) -> Origin | None:
    match = pattern.search(name)
    if not match or not is_namespace(match["namespace"]):
        return None
    parts = match.groupdict()
    return Origin(
        parts["namespace"],
        parts["pod"],
        parts.get("uid"),
        container=parts["container"],
        restart=int(parts["restart"]) if "restart" in parts else None,
        container_id=parts.get("container_id"),
    )
