"""The answer to `why` as text: the error, its excerpt, what to do, and then the rest."""

from collections import Counter
from collections.abc import Iterator

from afterpod.history.messages import plural
from afterpod.query.model import Answer, Entry
from afterpod.render import pod_tables
from afterpod.render import why_phrases as phrases
from afterpod.render.overview_text import group_lines
from afterpod.render.tables import Cell, Styled, clock, colour_of, paint, section, table
from afterpod.render.terminal import printable
from afterpod.render.why_phrases import as_shown, cut

MAX_TIMELINE_ROWS = 12
# Where failure groups or a table of pods have told most of it.
FEW_TIMELINE_ROWS = 6


def _opening(answer: Answer) -> list[str]:
    status = paint(phrases.status_of(answer), colour_of(answer.cause or answer.trouble))
    target = paint(answer.target, "bold")
    verdict = f"{status}: {printable(phrases.headline(answer))}"
    opening, rest = [f"{target}: {verdict}"], phrases.context_of(answer)
    if phrases.history_of(answer) and not answer.blame:  # one good run would hide the failures
        opening = [f"{target}: {printable(rest.pop())}", f"  Newest run: {verdict}"]
        rest.append(f"`logs {answer.target} --failed` shows the last run that failed.")
    return [*opening, *(f"  {printable(cut(text))}" for text in rest)]


def _quotations(answer: Answer, show_last_lines: bool) -> list[str]:
    lines = []
    if error := answer.diagnosis:
        source = phrases.source_of(error.pod, error.container, error.restart)
        quoted = [paint(x, "red" if error.line[:80] in x else None) for x in error.excerpt]
        lines += section(f"Error in {source}, at {error.time[11:19]} UTC", quoted)
    guesses = [printable(cut(each.line)) for each in answer.suspects]
    lines += section("Other lines that may be the error (guesses)", guesses)
    if (last := answer.last_lines) and (show_last_lines or not error):
        title = f"Last lines of {phrases.source_of(last.pod, last.container, last.restart)}"
        lines += section(title, [printable(cut(as_shown(line))) for line in last.lines])
    return lines


def _changes(answer: Answer) -> list[str]:
    if not (success := answer.last_success):
        return []
    cells = [phrases.change_cells(change, answer) for change in success.changes]
    lines = table(("", ""), [(name, f"{before} -> {after}") for name, before, after in cells])
    return section(
        f"Changed since the last success ({phrases.success_text(success)})",
        lines or [phrases.nothing_changed(success)],
    )


def _has_groups(answer: Answer, show_all: bool) -> bool:
    """Whether the groups say more than the headline and a short table of pods do."""
    groups = answer.groups
    if len(groups) < 2:
        return False
    is_cut = len(answer.pods) > pod_tables.MAX_PODS
    return is_cut or show_all or sum(not group.is_consequence for group in groups) > 1


def _timeline(answer: Answer, folded: list[Entry], show_all: bool) -> list[str]:
    entries = answer.timeline
    if not show_all:
        room = FEW_TIMELINE_ROWS if len(answer.pods) > pod_tables.MAX_PODS else MAX_TIMELINE_ROWS
        notable = [entry for entry in folded if not entry.routine]
        # The focus and the owners tell what happened, and other pods mostly repeat it.
        ranked = sorted(notable, key=lambda e: (e.uid in (None, answer.focus), e.warning))
        kept = set(map(id, ranked[-room:]))
        entries = [entry for entry in notable if id(entry) in kept]
    has_subjects = len({(entry.about, entry.uid) for entry in entries}) > 1
    rows: list[list[Cell]] = [
        [
            Styled(phrases.time_of(entry, entries), "dim"),
            phrases.subject_of(entry, answer) if has_subjects else None,
            Styled(entry.reason, "red" if entry.warning else None),
            cut(entry.message) + phrases.repeats_of(entry),
        ]
        for entry in entries
    ]
    is_short = not show_all and len(entries) < len(folded)
    title = "Timeline (UTC; --all shows every entry)" if is_short else "Timeline (UTC)"
    return section(title, table(("",) * 4, rows))


def _logs(answer: Answer) -> Iterator[Styled]:
    statuses = Counter(pod.logs for pod in answer.pods)
    for status, count in statuses.most_common():
        pod = next(pod for pod in answer.pods if pod.logs == status)
        which = "" if len(answer.pods) == 1 else f" for {plural(count, 'pod')}"
        is_shared = len({each.logs_detail for each in answer.pods if each.logs == status}) == 1
        if status == "complete" and count > 1:
            detail = "every container's log was read to its end"
        else:
            detail = pod.logs_detail if is_shared else f"{pod.pod}: {pod.logs_detail}"
        yield Styled(f"{status}{which}: {detail}", "red" if status == "incomplete" else None)


def _details(answer: Answer, show_all: bool) -> list[str]:
    focus = next((pod for pod in answer.pods[::-1] if pod.uid == answer.focus), None)
    facts: list[tuple[str, Cell]] = [*phrases.facts(answer, focus)]
    if focus and len(focus.containers) == 1:
        facts.append(("Container", pod_tables.container_summary(focus)))
    facts += [("Logs", status) for status in _logs(answer)]
    if focus and focus.logs != "none" and not answer.command:
        facts.append(("Logs", f"the archive has no line of {focus.pod} to show"))
    lines = table(("", ""), [(f"{name}:", value) for name, value in facts])
    if focus:
        lines += pod_tables.container_lines(focus) if len(focus.containers) > 1 else []
        shown = answer.diagnosis.excerpt if answer.diagnosis and not show_all else []
        lines += pod_tables.termination_lines(focus, shown)
    return section("Details", lines)


def _other_runs(answer: Answer) -> list[str]:
    rows: list[list[Cell]] = [
        [clock(run.began), run.cluster, run.namespace, run.cause or "unfinished", run.uid]
        for run in answer.other_runs
    ]
    more = answer.other_run_count - len(rows)
    lines = table(("BEGAN", "CLUSTER", "NAMESPACE", "CAUSE", "UID"), rows) if rows else []
    return [*lines, *([f"and {more} more"] if more else [])]


def as_text(
    answer: Answer, entries: list[Entry], show_all: bool = False, show_last_lines: bool = False
) -> str:
    """`entries` is the timeline, folded across pods. An excerpt replaces the last lines."""
    quotations = _quotations(answer, show_last_lines or show_all)
    steps = [answer.next_step, answer.command and f"Full log: {answer.command}"]
    parts = [quotations, section("Next", [printable(step) for step in steps if step])]
    if answer.diagnosis and not phrases.leading_error(answer):
        parts.reverse()  # the error probably only follows from the cause
    lines = [*_opening(answer), *parts[0], *parts[1]]
    if _has_groups(answer, show_all):
        lines += section("Failures", group_lines(answer.groups, show_all))
    lines += _changes(answer)
    if len(answer.pods) > 1:
        lines += section("Pods", pod_tables.pod_lines(answer, show_all))
    lines += [*_timeline(answer, entries, show_all), *_details(answer, show_all)]
    title = "Other runs of this name (select one by its uid, or with -n)"
    return "\n".join([*lines, *section(title, _other_runs(answer))]) + "\n"
