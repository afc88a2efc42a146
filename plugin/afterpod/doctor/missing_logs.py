"""Checks for pods that ran but whose logs never arrived."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from afterpod.doctor.findings import Finding, failure, ok, warning
from afterpod.history.messages import plural
from afterpod.query.service import QueryService
from afterpod.records import EXCLUDED, READER_STARTED, UNPROVEN, Exit, Gap, Pod, Seal
from afterpod.runtime import times
from afterpod.sources.container_filter import STREAMS, excluded_streams

DEFAULT_SECONDS = 86400.0
# The lines of a run that ended more recently than this may still be on their way.
IN_TRANSIT_SECONDS = 60
EXAMPLES = 3
# These gaps come from the size limits, which the disk check reports.
_EXPIRY = ("max-size", "min-free")
# These gaps mean that a node reader saw the container run, and knows of no lost line.
_NO_LOSS = (EXCLUDED, UNPROVEN)

_CHECK_THE_FILES = "run doctor as the user that runs afterpod; `afterpod verify` lists any damage"
_CHECK_THE_READER = (
    "check that a node reader runs on that node and tolerates its taints, that it does not exclude "
    "these pods, and what doctor says there; pods that came and went while it was down are lost"
)
_CHECK_THE_SENDER = (
    "unless they printed nothing, check that the sender on that node runs and can connect; "
    "Fluent needs afterpod's stanza, since its defaults miss short pods"
)


def check_logs(archives: Sequence[Path], seconds: float) -> Iterator[Finding]:
    now = times.now()
    since, until = times.shifted(now, -seconds), times.shifted(now, -IN_TRANSIT_SECONDS)
    exits: list[Exit] = []
    annotations: dict[str | None, dict[str, str]] = defaultdict(dict)
    accounted_for: set[str | None] = set()
    exempt: set[str | None] = set()
    expired: set[str | None] = set()
    gaps: list[Gap] = []
    has_seals = False
    unread: list[str] = []
    services = [QueryService([root], warn=unread.append) for root in archives if root.is_dir()]
    for record in (each for service in services for each in service.records("events", since)):
        if isinstance(record, Exit) and since <= record.time <= until:
            exits.append(record)
        elif isinstance(record, Seal) or (
            isinstance(record, Gap) and record.reason in (READER_STARTED, *_NO_LOSS)
        ):
            has_seals = True
            accounted_for.add(record.uid)
        elif isinstance(record, Pod):
            annotations[record.uid].update(record.annotations or {})
            if _is_exempt(record):
                exempt.add(record.uid)
        elif isinstance(record, Gap) and record.reason in _EXPIRY:
            expired.update(record.pods or ())
        elif isinstance(record, Gap) and record.time >= since:
            gaps.append(record)

    ran = {
        run.uid: run
        for run in exits
        if run.uid not in exempt and not _is_excluded(run, annotations[run.uid])
    }
    unsealed = [run for uid, run in ran.items() if uid not in accounted_for]
    folders = {run.namespace for run in unsealed}
    names = {name for service in services for name in service.names_with_logs(folders)}
    if unread:
        yield failure(unread[0], _CHECK_THE_FILES)
        return
    missing = [
        run
        for run in unsealed
        if run.pod not in expired
        and (run.namespace, run.uid) not in names
        # Fluent can send a pod's name alone. A node reader always knows the uid.
        and (has_seals or (run.namespace, run.pod) not in names)
    ]
    period, pods = f"in the last {times.duration_text(seconds)}", plural(len(ran), "pod")
    if missing:
        text = f"no log arrived for {len(missing)} of the {pods} that ran {period}"
        text += f": {_examples(missing)}"
        yield failure(text, _CHECK_THE_READER) if has_seals else warning(text, _CHECK_THE_SENDER)
    elif ran:
        yield ok(f"no log is missing of the {pods} in which a container ended {period}")
    else:
        yield ok(f"no container ended {period}, not counting the last minute")
    for reason, count in Counter(gap.reason for gap in gaps).most_common():
        latest = max((gap for gap in gaps if gap.reason == reason), key=lambda gap: gap.time)
        yield warning(
            f"`{reason}` gaps {period}: {count}. The latest: {latest.message}",
            "the missing data is lost; docs/format.md says how to prevent each kind",
        )


def _is_exempt(pod: Pod) -> bool:
    """Whether the pod ended before afterpod saw it, or is static and logs under another uid."""
    was_over_when_first_seen = bool(pod.created) and pod.phase in ("Succeeded", "Failed")
    return was_over_when_first_seen or bool(pod.static_uid)


def _is_excluded(run: Exit, annotations: Mapping[str, str]) -> bool:
    return excluded_streams(annotations, run.container or "") == set(STREAMS)


def _examples(missing: list[Exit]) -> str:
    nodes = Counter(run.node or "an unknown node" for run in missing)
    parts = []
    for node, count in nodes.most_common(EXAMPLES):
        example = next(run for run in reversed(missing) if (run.node or node) == node)
        parts.append(f"{count} on {node}, such as {example.namespace}/{example.pod}")
    if len(nodes) > EXAMPLES:
        parts.append(f"the rest on {len(nodes) - EXAMPLES} more nodes")
    return "; ".join(parts)
