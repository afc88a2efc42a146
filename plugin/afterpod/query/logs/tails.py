"""The last lines of each container, which are read backwards until every one has enough."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable

from afterpod.archive.read.index import Block
from afterpod.query.archives import Extent
from afterpod.query.logs.reader import OrderedReader
from afterpod.query.logs.selection import Selection, container_of
from afterpod.records import Container, Log
from afterpod.runs.pods import CLOCK_SLACK_SECONDS, TRAILING_SECONDS, ArchivedPod
from afterpod.runtime import times

# A tail holds about this much text of `partial` records in all, since a progress bar is one line
# without end. Each container gets at least the second figure.
PARTIAL_CHARACTERS, MIN_PARTIAL_CHARACTERS = 4 << 20, 32 << 10


class Omitted(str):
    """The empty message of a `partial` record whose text a tail had no room for."""


def last_lines(
    selection: Selection,
    count: int,
    extents: Iterable[Extent] | None = None,
    max_characters: int | None = None,
    per: Callable[[Log], Hashable] = container_of,
) -> list[Log]:
    """Return the records that make up the last `count` lines of each container, in time order.

    It gives one line more, since the pieces of another stream's line can lie around it.
    With `max_characters`, reading also stops at about that much text of each container.
    Without it, older pieces of very long lines can be `Omitted`.
    """
    kept: list[Log] = []
    ends: Counter[Hashable] = Counter()
    sizes: Counter[Hashable] = Counter()  # of all text with `max_characters`, or else of pieces
    done: set[Hashable] = set()
    wanted = _test_of_blocks(selection, done)
    with selection.spans(extents if count else ()) as spans:
        for lines in OrderedReader(selection, spans, is_backward=True, wanted=wanted):
            for line in reversed(lines):
                if (container := per(line)) in done:
                    continue
                ends[container] += not line.partial
                if ends[container] > count + 1:
                    done.add(container)
                    continue
                kept.append(line)
                if max_characters:
                    sizes[container] += len(line.message)
                    if sizes[container] >= max_characters:
                        done.add(container)
                elif line.partial:
                    share = PARTIAL_CHARACTERS // max(len(ends), len(selection.pods))
                    if sizes[container] >= max(share, MIN_PARTIAL_CHARACTERS):
                        line.message = Omitted()
                    sizes[container] += len(line.message)
    return kept[::-1]


def _test_of_blocks(selection: Selection, done: set[Hashable]) -> Callable[[Block], bool]:
    """Make a test of whether a block can hold lines of a container that is not in `done` yet."""
    by_name: dict[str, list[ArchivedPod]] = defaultdict(list)
    for pod in selection.pods:
        by_name[pod.name].append(pod)

    def is_needed(block: Block) -> bool:
        pods = [pod for key in block.each_key() for pod in by_name.get(key, ())]
        if not all(pod.states for pod in pods) and (tallies := block.tallies()):
            namespaces = {pod.namespace for pod in pods}
            return any(
                not t.uid or (namespace, t.uid, t.container) not in done
                for t in tallies
                if t.pod in by_name and selection.container in (None, t.container)
                for namespace in namespaces
            )
        return not pods or any(
            _may_hold_last_lines(pod, block, done, selection.container) for pod in pods
        )

    return is_needed


def _is_last_run(pod: ArchivedPod, status: Container) -> bool:
    """Whether the container cannot restart. One that can may have done so unobserved."""
    return (status.state == "terminated" and status.finished is not None) and (
        pod.phase in ("Succeeded", "Failed")
        or (status.type == "init" and status.exit_code == 0 and not _has_restart_rules(pod))
        or bool(pod.first and not pod.first.may_restart(status.name))
    )


def _has_restart_rules(pod: ArchivedPod) -> bool:
    """Such a rule can run the init containers again."""
    return any(container.restart_rules for container in pod.containers)


def _may_hold_last_lines(
    pod: ArchivedPod, block: Block, done: set[Hashable], only: str | None
) -> bool:
    """Whether the block can hold a line among the last of one of the pod's containers."""
    if not pod.states:
        return True
    for status in pod.states[-1].containers:
        if only not in (None, status.name):
            continue
        if _is_last_run(pod, status) and block.first > times.shifted(
            status.finished or "", TRAILING_SECONDS
        ):
            continue
        if (
            not status.restart
            and status.started
            and block.last < times.shifted(status.started, -CLOCK_SLACK_SECONDS)
        ):
            continue
        if (pod.namespace, pod.uid, status.name) not in done:
            return True
    return False
