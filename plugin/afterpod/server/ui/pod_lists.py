"""The list of failures, grouped by error, and the list of all pods."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from afterpod.causes import CAUSES
from afterpod.history.objects import Selector
from afterpod.query.model import (
    FailureGroup,
    ListOptions,
    ListPosition,
    Row,
    Scope,
    count,
    parse_time,
)
from afterpod.query.service import QueryService
from afterpod.runtime.errors import UsageError
from afterpod.server.ui.urls import Parameters, RunLinks, url

FILTERS = ("namespace", "selector", "since", "until", "cause", "cluster")
ALL_TIME = "all"
# Without a period in the URL, the first of these that has a result.
DEFAULT_PERIODS = ("24h", "7d", ALL_TIME)
GROUPS_PER_PAGE = 50
PODS_PER_PAGE = 200


class AffectedRun(NamedTuple):
    """The pods of one run that are in one group."""

    links: RunLinks
    rows: list[Row]


class Card(NamedTuple):
    group: FailureGroup
    runs: list[AffectedRun]  # the latest first
    last_seen: str
    example: Row


def _last_seen(row: Row) -> str:
    return row.ended or row.created


def _parse_cause(text: str) -> str:
    if text not in (known := [*CAUSES, "unfinished"]):
        raise ValueError(f"{text!r} is not a cause: choose from {', '.join(sorted(known))}")
    return text


def _parse_position(text: str) -> ListPosition:
    try:
        return msgspec.json.decode(text, type=ListPosition)
    except ValueError:
        raise ValueError(f"{text!r} is not a place in this list") from None


def _periods(parameters: Parameters) -> Iterator[tuple[str, Scope]]:
    """The periods to try, each with a scope that has all filters but `cause`."""
    scope = replace(
        parameters.scope,
        selector=parameters.parsed("selector", Selector.parse) or Selector(),
        until=parameters.parsed("until", parse_time),
    )
    for period in [parameters["since"]] if parameters["since"] else DEFAULT_PERIODS:
        since = None
        if period != ALL_TIME:
            since = Parameters({"since": period}).parsed("since", parse_time)
        if not (since and scope.until and since > scope.until):
            yield period, replace(scope, since=since)
        elif parameters["since"]:
            raise UsageError("the period is empty: `since` is later than `until`")


def _cards(rows: list[Row]) -> list[Card]:
    """Make a card of each group: the largest first, and among equals the latest."""
    cards = []
    for group, members in QueryService.groups(rows):
        by_run = defaultdict(list)
        for row in sorted(members, key=_last_seen, reverse=True):
            by_run[RunLinks.of_workload(row)].append(row)
        runs = [AffectedRun(*each) for each in by_run.items()]
        cards.append(Card(group, runs, max(map(_last_seen, members)), members[0]))
    cards.sort(key=lambda card: card.last_seen, reverse=True)
    return sorted(cards, key=lambda card: (card.group.is_consequence, -card.group.count))


def _failures(service: QueryService, parameters: Parameters, cause: str | None) -> dict[str, Any]:
    for period, scope in _periods(parameters):  # noqa: B007
        if found := list(service.ls(None, scope, ListOptions(only_failed=True))):
            break
    cards = _cards([row for row in found if cause in (None, row.status)])
    last_page = max(math.ceil(len(cards) / GROUPS_PER_PAGE), 1)
    page = min(parameters.parsed("page", count) or 1, last_page)
    return {
        "period": period,
        "counts": Counter(row.status for row in found),
        "items": cards[(page - 1) * GROUPS_PER_PAGE : page * GROUPS_PER_PAGE],
        "reasons": sum(not card.group.is_consequence for card in cards),
        "previous": page > 1 and {"page": page - 1},
        "next": page < last_page and {"page": page + 1},
    }


def _pods(service: QueryService, parameters: Parameters, cause: str | None) -> dict[str, Any]:
    """A page begins at a row and not at a number, so that no row repeats while pods arrive."""
    for period, scope in _periods(parameters):  # noqa: B007
        if counts := Counter(service.count_by_status(scope)):
            break
    after, before = (parameters.parsed(name, _parse_position) for name in ("after", "before"))
    options = ListOptions(
        diagnose=False,
        status=cause,
        newest_first=not before,
        after=before or after,
        limit=PODS_PER_PAGE + 1,
    )
    rows = list(service.ls(None, scope, options))
    has_more, rows = len(rows) > PODS_PER_PAGE, rows[:PODS_PER_PAGE][:: -1 if before else 1]

    def link(name: str, at: int) -> dict[str, str] | None:
        return {name: msgspec.json.encode(rows[at].position).decode()} if rows else None

    return {
        "period": period,
        "counts": counts,
        "items": rows,
        "previous": (has_more if before else after) and link("before", 0),
        "next": (before or has_more) and link("after", -1),
    }


def list_values(service: QueryService, parameters: Parameters, path: str) -> dict[str, object]:
    """Give the template's values for `/`, the failures, or for `/pods`."""
    cause = parameters.parsed("cause", _parse_cause)
    values = (_failures if path == "/" else _pods)(service, parameters, cause)
    counts = values.pop("counts")
    return values | {
        "total": counts[cause] if cause else counts.total(),
        "causes": counts.most_common(),
        "namespaces": sorted(name for name in service.namespaces() if not name.startswith("_")),
        "with_filters": functools.partial(url, path, **parameters.only(*FILTERS)),
        "links_of": RunLinks.of_workload,
        "pod_links_of": RunLinks.of_pod,
    }
