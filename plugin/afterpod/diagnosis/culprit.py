"""Tells the pod that broke a distributed job from the pods that only lost it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from afterpod.diagnosis.engine import FoundError
from afterpod.runtime import times

# A container's end is stamped to the second, and by another node's clock.
CLOCK_SKEW_SECONDS = 2
# Ranks that wait in one collective fail within this time of each other.
_TOGETHER_SECONDS = 1


@dataclass(frozen=True, slots=True)
class JobMember:
    """One pod of a workload's run. Times are RFC 3339 in UTC."""

    uid: str
    finding: FoundError | None = None
    ended: str | None = None  # when its container exited, or else when it was deleted or lost
    failed: bool = False  # by itself or by its node; not by the controller's clean-up
    succeeded: bool = False
    addresses: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()  # its name and spec.hostname
    index: int | None = None  # its completion or replica index


class CulpritBasis(StrEnum):
    """The evidence against a culprit, strongest first."""

    NAMED = "named"  # a victim's error gives its address, host or rank
    FAILED_FIRST = "failed-first"  # it printed its own error, or ended, before any victim's error
    OWN_ERROR = "own-error"  # it printed its own error, though after a victim's
    SILENT = "silent"  # it alone reported nothing while the others waited


@dataclass(frozen=True, slots=True)
class Culprit:
    uid: str
    basis: CulpritBasis
    finding: (
        FoundError | None
    )  # None if its log does not say why: a victim's error is no substitute
    victims: tuple[str, ...]


def pick_culprit(members: Sequence[JobMember]) -> Culprit | None:
    """Find the pod that the others' errors point at.

    None means that no pod reports a lost peer, or that the evidence singles out no pod. The
    order in which the pods ended is then all that is known.
    """
    named = _named_peers(members)
    victims = [m for m in members if m.finding and (m.finding.blames_peer or m.uid in named)]
    if not victims:
        return None
    victims.sort(key=_moment)
    lost = {victim.uid for victim in victims}
    others = sorted((m for m in members if m.uid not in lost), key=_moment)
    accused = {named[victim.uid] for victim in victims if victim.uid in named}
    broken = [m for m in others if not m.succeeded and (m.finding or m.failed)]
    before = [m for m in broken if _seconds(victims[0], m) <= CLOCK_SKEW_SECONDS]
    unfinished = [m for m in others if not m.succeeded]
    waited = [m for m in victims if m.finding and m.finding.peer and m.finding.peer.silent]
    notified = [m for m in victims if m.finding and m.finding.peer and m.finding.peer.notified]
    awaited = {named.get(victim.uid) for victim in waited}
    dead = {
        named.get(m.uid) for m in victims if m.finding and m.finding.peer and m.finding.peer.died
    }
    suspects = (
        (CulpritBasis.NAMED, [m for m in others if m.uid in dead]),
        (CulpritBasis.NAMED, [m for m in before if m.uid in accused]),
        (CulpritBasis.FAILED_FIRST, before),
        (CulpritBasis.NAMED, [m for m in others if m.uid in accused]),
        (CulpritBasis.OWN_ERROR, [m for m in broken if m.finding]),
        (CulpritBasis.NAMED, [m for m in victims if m.uid in awaited]),
        (CulpritBasis.SILENT, unfinished if waited and len(unfinished) == 1 else []),
        (
            CulpritBasis.SILENT,
            notified if len(notified) == 1 < len(victims) and not unfinished else [],
        ),
        (CulpritBasis.SILENT, [] if unfinished else _straggler(victims, waited)),
    )
    for basis, found in suspects:
        if found:
            pod = found[0]
            rest = tuple(victim.uid for victim in victims if victim is not pod)
            return Culprit(pod.uid, basis, None if pod.uid in lost else pod.finding, rest)
    return None


_NEVER = "9999-01-01T00:00:00.000000000Z"


def _moment(member: JobMember) -> str:
    """When a pod went wrong: its error's own time, since exit hooks can delay its end."""
    return (member.finding and member.finding.time) or member.ended or _NEVER


def _seconds(first: JobMember, second: JobMember) -> float:
    if _NEVER in (_moment(first), _moment(second)):
        return float("inf")
    return times.seconds_between(_moment(first), _moment(second))


def _named_peers(members: Sequence[JobMember]) -> dict[str, str]:
    """Map each pod whose error names exactly one other pod to that pod."""
    # A pod's index is its rank only if each pod runs one process, and no role shifts the count.
    ranked = [
        (m.finding.rank, m.index) for m in members if m.finding and m.finding.rank is not None
    ]
    indexes_are_ranks = all(rank == index for rank, index in ranked)
    owners: dict[str | int | None, set[str]] = {}
    for member in members:
        rank = member.index if indexes_are_ranks else None
        for name in (*member.addresses, *member.hosts, rank):
            if name is not None:
                owners.setdefault(name, set()).add(member.uid)
    named = {}
    for member in members:
        if peer := member.finding and member.finding.peer:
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
