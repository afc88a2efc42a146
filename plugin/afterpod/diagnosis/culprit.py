"""Tells the pod that broke a distributed job from the pods that only lost it."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from afterpod.diagnosis.peers import Peer
from afterpod.runtime import times

# A container's end is stamped to the second, and by another node's clock.
CLOCK_SKEW_SECONDS = 2
# Ranks that wait in one collective fail within this time of each other.
_TOGETHER_SECONDS = 1

_NEVER = "9999-01-01T00:00:00.000000000Z"

# The evidence against a culprit, strongest first.
CulpritEvidence = Literal[
    "named",  # a victim's error gives its address, host or rank
    "failed-first",  # it printed its own error, or ended, before any victim's error
    "own-error",  # it printed its own error, though after a victim's
    "silent",  # it alone reported nothing while the others waited
]


class JobMember(NamedTuple):
    """One pod of a workload's run."""

    uid: str
    moment: str | None  # of its error, since exit hooks can delay its end; or else of that end
    has_error: bool
    peer: Peer | None  # which its error tells of
    rank: int | None  # of the process that printed the error
    failed: bool = False  # by itself or by its node; not by the controller's clean-up
    succeeded: bool = False
    names: tuple[str, ...] = ()  # its addresses, name and spec.hostname
    replica: int | None = None  # its completion or replica index


class Culprit(NamedTuple):
    uid: str
    basis: CulpritEvidence
    victims: tuple[str, ...]


def pick_culprit(members: Sequence[JobMember]) -> Culprit | None:
    """Find the pod that the others' errors point at.

    None means that no pod reports a lost peer, or that the evidence singles out no pod. The
    order in which the pods ended is then all that is known.
    """
    named = _named_peers(members)
    peers = {m.uid: m.peer for m in members if m.peer and (m.peer.in_job or m.uid in named)}
    if not peers:
        return None
    members = sorted(members, key=lambda member: member.moment or _NEVER)
    victims = [m for m in members if m.uid in peers]
    others = [m for m in members if m.uid not in peers]
    unfinished = [m for m in others if not m.succeeded]
    broken = [m for m in unfinished if m.has_error or m.failed]
    before = [m for m in broken if _seconds(victims[0], m) <= CLOCK_SKEW_SECONDS]
    waited = [m for m in victims if peers[m.uid].silent]
    notified = [m for m in victims if peers[m.uid].notified]
    awaited = {named.get(victim.uid) for victim in waited}
    dead = {named.get(uid) for uid, peer in peers.items() if peer.died}
    accused = set(named.values())
    suspects: tuple[tuple[CulpritEvidence, list[JobMember]], ...] = (
        ("named", [m for m in others if m.uid in dead]),
        ("named", [m for m in before if m.uid in accused]),
        ("failed-first", before),
        ("named", [m for m in others if m.uid in accused]),
        ("own-error", [m for m in broken if m.has_error]),
        ("named", [m for m in victims if m.uid in awaited]),
        ("silent", unfinished if waited and len(unfinished) == 1 else []),
        ("silent", notified if len(notified) == 1 < len(victims) and not unfinished else []),
        ("silent", [] if unfinished else _straggler(victims, waited)),
    )
    for basis, found in suspects:
        if found:
            return Culprit(found[0].uid, basis, tuple(m.uid for m in victims if m is not found[0]))
    return None


def _seconds(first: JobMember, second: JobMember) -> float:
    if not (first.moment and second.moment):
        return float("inf")
    return times.seconds_between(first.moment, second.moment)


def _named_peers(members: Sequence[JobMember]) -> dict[str, str]:
    """Map each pod whose error names exactly one other pod to that pod."""
    # A pod's index is its rank only if each pod runs one process, and no role shifts the count.
    indexes_are_ranks = all(member.rank in (None, member.replica) for member in members)
    owners: dict[str | int | None, set[str]] = {}
    for member in members:
        rank = member.replica if indexes_are_ranks else None
        for name in (*member.names, rank):
            if name is not None:
                owners.setdefault(name, set()).add(member.uid)
    named = {}
    for member in members:
        if peer := member.peer:
            for name in (peer.address, peer.host and peer.host.partition(".")[0], peer.rank):
                if len(found := owners.get(name, set())) == 1 and member.uid not in found:
                    named[member.uid] = next(iter(found))
                    break
    return named


def _straggler(victims: list[JobMember], waited: list[JobMember]) -> list[JobMember]:
    """Find the rank that kept the others waiting, and found them gone when it arrived."""
    last = victims[-1]
    if not waited or last in waited or _seconds(victims[0], waited[0]) > _TOGETHER_SECONDS:
        return []
    return [last] if _seconds(victims[-2], last) > _TOGETHER_SECONDS else []
