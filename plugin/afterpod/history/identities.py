"""Which pod a line or an Event belongs to. A name alone never decides, since names get reused."""

import sys
from collections import Counter

import msgspec
from msgspec.structs import replace

from afterpod.history.tracked_pod import TrackedPod
from afterpod.loglines import ID_PREFIX, Origin
from afterpod.runtime import times

# A controller can report on a pod for this long after it is gone.
LATE_EVENT_SECONDS = 60


class Identity(msgspec.Struct, gc=False):
    uid: str
    namespace: str
    pod: str
    node: str | None
    workload: str | None
    workload_uid: str | None
    phase: str
    created: str
    gone: str | None
    aliases: tuple[str, ...]  # its container id prefixes, and a static pod's other uid
    ignored: bool


def _is_named(origin: Origin, identity: Identity, container: str | None) -> bool:
    """Whether the origin has this pod's names. `container` is known only from a container id.

    The id proves which name is which, so then they may be in any order, as in a user's own tag.
    """
    if (origin.namespace, origin.pod) == (identity.namespace, identity.pod):
        return True
    given = Counter([origin.namespace, origin.pod, origin.container])
    return bool(container) and given == Counter([identity.namespace, identity.pod, container])


class IdentityIndex:
    def __init__(self) -> None:
        self.by_uid: dict[str, Identity] = {}
        self.phases: Counter[str] = Counter()  # of the pods that exist
        self._by_name: dict[tuple[str, str], tuple[str, ...]] = {}
        self._by_alias: dict[str, tuple[str, str | None, int | None]] = {}

    def learn(self, uid: str, tracked: TrackedPod) -> None:
        self.forget(uid)
        first, last = tracked.first, tracked.last
        aliases: dict[str, tuple[str, str | None, int | None]] = {
            container_id[:ID_PREFIX]: (uid, sys.intern(container), restart)
            for container_id, (container, restart) in tracked.runs.items()
        }
        if first.static_uid:
            aliases[first.static_uid] = uid, None, None
        identity = self.by_uid[uid] = Identity(
            uid,
            sys.intern(first.namespace),
            first.pod or "",
            last.node and sys.intern(last.node),
            first.workload,
            first.workload_uid,
            sys.intern(last.phase),
            first.created or first.time,
            last.time if last.gone else None,
            tuple(aliases),
            tracked.ignored,
        )
        self._by_alias |= aliases
        name = identity.namespace, identity.pod
        self._by_name[name] = (*self._by_name.get(name, ()), uid)
        self.phases[identity.phase] += not identity.gone

    def forget(self, uid: str) -> None:
        if not (identity := self.by_uid.pop(uid, None)):
            return
        self.phases[identity.phase] -= not identity.gone
        for alias in identity.aliases:
            if self._by_alias.get(alias, ("",))[0] == uid:
                del self._by_alias[alias]
        name = identity.namespace, identity.pod
        if others := tuple(other for other in self._by_name.pop(name) if other != uid):
            self._by_name[name] = others

    def complete(self, origin: Origin) -> Origin | None:
        """The origin with all that is known of its pod, or None if that pod is not known."""
        # Trust the container id first: Fluent's uid can be that of another pod of this name.
        for alias in ((origin.container_id or "")[:ID_PREFIX], origin.uid or ""):
            uid, container, restart = self._by_alias.get(alias) or (alias, None, None)
            identity = self.by_uid.get(uid)
            if not identity or not _is_named(origin, identity, container):
                continue
            if origin.container_id and not container and self._name_may_be_reused(identity):
                return None
            return replace(
                origin,
                namespace=identity.namespace,
                pod=identity.pod,
                uid=uid,
                node=identity.node or origin.node,
                workload=identity.workload,
                container=container or origin.container,
                restart=origin.restart if restart is None else restart,
                container_id=None if container else origin.container_id,
            )
        return None

    def without_doubt(self, origin: Origin) -> Origin:
        """Drops the uid of an origin that `complete` refused, so readers use its container id."""
        is_doubtful = origin.container_id and origin.uid in self.by_uid
        return replace(origin, uid=None) if is_doubtful else origin

    def current_uid(self, uid: str) -> str:
        """Maps kubelet's uid for a static pod to that of its mirror pod in the API."""
        return self._by_alias.get(uid, (uid,))[0]

    def _name_may_be_reused(self, identity: Identity) -> bool:
        return bool(identity.gone) or len(self._by_name[identity.namespace, identity.pod]) > 1

    def named(self, namespace: str, pod: str, time: str) -> Identity | None:
        """The one pod of that name that existed at that time, if there is just one."""
        earlier = times.shifted(time, -LATE_EVENT_SECONDS)
        found = [
            identity
            for uid in self._by_name.get((namespace, pod), ())
            if (identity := self.by_uid[uid]).created <= time and earlier <= (identity.gone or time)
        ]
        return found[0] if len(found) == 1 else None
