"""Failure groups as text, and the answer to `why` for a node or a selector."""

from afterpod.query.model import FailureGroup, Overview
from afterpod.render.tables import Cell, Styled, clock, colour_of, paint, section, table
from afterpod.render.terminal import printable
from afterpod.render.why_phrases import cut, group_text

MAX_GROUPS = 10
MAX_EVENTS = 12
MAX_ERROR_CHARACTERS = 160


def group_lines(groups: list[FailureGroup], show_all: bool = False) -> list[str]:
    shown = groups if show_all else groups[:MAX_GROUPS]
    has_namespaces = len({group.namespace for group in groups}) > 1
    rows: list[list[Cell]] = [
        [
            group.count,
            Styled(group.cause, colour_of(group.cause)),
            group.namespace if has_namespaces else None,
            group.example,
            Styled(
                cut(group_text(group), MAX_ERROR_CHARACTERS),
                "dim" if group.is_consequence else None,
            ),
        ]
        for group in shown
    ]
    lines = table(("PODS", "CAUSE", "NAMESPACE", "EXAMPLE", "ERROR"), rows) if rows else []
    if rest := groups[len(shown) :]:
        pods = sum(group.count for group in rest)
        lines.append(f"and {pods:,} more in {len(rest):,} smaller groups")
    return lines


def _events(overview: Overview, show_all: bool) -> list[str]:
    """The latest Events, with Warnings before any others."""
    ranked = sorted(overview.events, key=lambda event: event.type == "Warning")[::-1]
    kept = set(map(id, ranked if show_all else ranked[:MAX_EVENTS]))
    rows: list[list[Cell]] = [
        [
            Styled(clock(event.time), "dim"),
            Styled(event.reason or "", "red" if event.type == "Warning" else None),
            cut(event.message) + (f" (x{event.count})" if event.count > 1 else ""),
        ]
        for event in overview.events
        if id(event) in kept
    ]
    more = len(overview.events) - len(rows)
    lines = [*table(("",) * 3, rows), *([f"and {more:,} more: --all shows them"] if more else [])]
    return lines or ["none in the archive"]


def overview_text(overview: Overview, show_all: bool = False) -> str:
    lines = [f"{paint(overview.target, 'bold')}: {printable(overview.message)}"]
    lines += [f"  {printable(note)}" for note in overview.notes]
    lines += section("Failures", group_lines(overview.groups, show_all))
    lines += section("Next", [printable(overview.next_step)] if overview.next_step else [])
    if overview.node:
        lines += section("Events of the node (UTC)", _events(overview, show_all))
    return "\n".join(lines) + "\n"
