"""The list of failures, grouped by error, the list of all pods, and the report on their runs."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import msgspec

from afterpod.causes import CAUSES, blame_text
from afterpod.history.objects import Selector
from afterpod.query.model import (
    FailureGroup,
    ListOptions,
    ListPosition,
    ReportOptions,
    Row,
    Scope,
    count,
    grouping,
)
from afterpod.query.service import QueryService
from afterpod.runtime.errors import UsageError
from afterpod.server.ui.typed_times import typed_time
from afterpod.server.ui.urls import Parameters, RunLinks, url

FILTERS = ("namespace", "selector", "since", "until", "cause", "cluster")
ALL_TIME = "all"
# Without a period in the URL, the first of these that has a result.
DEFAULT_PERIODS = ("24h", "7d", ALL_TIME)
REPORT_PERIOD = "7d"
REPORT_ROWS = 200
GROUPS_PER_PAGE = 50
PODS_PER_PAGE = 200
# Only the newest so many rows are grouped or counted, so a page's cost has a limit.
MAX_COUNTED = 2000


class AffectedRun(NamedTuple):
    """The pods of one run that are in one group."""

    links: RunLinks
    rows: list[Row]


class Card(NamedTuple):
    group: FailureGroup
    runs: list[AffectedRun]  # the latest first
    last_seen: str
    fault: str | None  # whose failure it was, if all its pods agree
    example: Row  # the first failure of the latest run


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


def _position_text(row: Row) -> str:
    return msgspec.json.encode(row.position).decode()


def periods(
    parameters: Parameters, defaults: tuple[str, ...] = DEFAULT_PERIODS
) -> Iterator[tuple[str, Scope]]:
    """The periods to try, each with a scope that has all filters but `cause`."""
    scope = replace(
        parameters.scope,
        selector=parameters.parsed("selector", Selector.parse) or Selector(),
        until=parameters.parsed("until", partial(typed_time, is_end=True)),
    )
    given = parameters["since"] or (scope.until and ALL_TIME)
    for period in [given] if given else defaults:
        since = None
        if period != ALL_TIME:
            since = Parameters({"since": period}).parsed("since", typed_time)
        if since and scope.until and since > scope.until:
            raise UsageError("the period is empty: `since` is later than `until`")
        yield period, replace(scope, since=since)


def _card(group: FailureGroup, members: list[Row]) -> Card:
    by_run = defaultdict(list)
    for row in sorted(members, key=_last_seen, reverse=True):
        by_run[RunLinks.of_workload(row)].append(row)
    runs = [AffectedRun(*each) for each in by_run.items()]
    example = runs[0].rows[-1]
    ((own, _),) = QueryService.groups([example])
    group = msgspec.structs.replace(group, message=own.message, cause=own.cause)
    is_alike = len({(row.blame, row.retryable) for row in members}) == 1
    blame = example.blame if is_alike and not group.is_consequence else None
    fault = blame and blame_text(blame, example.retryable)
    return Card(group, runs, _last_seen(runs[0].rows[0]), fault, example)


def _counts(rows: Iterable[Row]) -> tuple[Counter[str], bool]:
    """Count rows by status, and say whether they are all there are."""
    counts = Counter(row.status for row in rows)
    return counts, counts.total() <= MAX_COUNTED


def _failures(service: QueryService, parameters: Parameters, cause: str | None) -> dict[str, Any]:
    after = parameters.parsed("after", _parse_position)
    options = ListOptions(
        only_failed=True, status=cause, newest_first=True, after=after, limit=MAX_COUNTED + 1
    )
    any_cause = replace(options, status=None, diagnose=False)
    for period, scope in periods(parameters):  # noqa: B007
        if found := list(service.ls(None, scope, options)):
            break
    counts, has_all_counts = _counts(service.ls(None, scope, any_cause) if cause else found)
    rows = found[:MAX_COUNTED]
    groups = QueryService.groups(rows)
    groups.sort(key=lambda each: max(map(_last_seen, each[1])), reverse=True)
    groups.sort(key=lambda each: (each[0].is_consequence, -each[0].count))
    last_page = max(math.ceil(len(groups) / GROUPS_PER_PAGE), 1)
    page = min(parameters.parsed("page", count) or 1, last_page)
    shown = groups[(page - 1) * GROUPS_PER_PAGE : page * GROUPS_PER_PAGE]
    return {
        "period": period,
        "total": len(rows),
        "counts": dict(counts.most_common()),
        "has_all_counts": has_all_counts,
        "items": [_card(*each) for each in shown],
        "has_clusters": any(row.cluster for row in rows),
        "reasons": sum(not group.is_consequence for group, _ in groups),
        "older": found[MAX_COUNTED:] and {"after": _position_text(rows[-1])},
        "previous": page > 1 and {"page": page - 1, **parameters.only("after")},
        "next": page < last_page and {"page": page + 1, **parameters.only("after")},
    }


def _pods(service: QueryService, parameters: Parameters, cause: str | None) -> dict[str, Any]:
    """A page begins at a row and not at a number, so that no row repeats while pods arrive."""
    after, before = (parameters.parsed(name, _parse_position) for name in ("after", "before"))
    options = ListOptions(
        diagnose=False,
        status=cause,
        newest_first=not before,
        after=before or after,
        limit=PODS_PER_PAGE + 1,
    )
    for period, scope in periods(parameters):  # noqa: B007
        if rows := list(service.ls(None, scope, options)):
            break
    if scope.since:
        counts, has_all_counts = Counter(service.count_by_status(scope)), True
    else:
        newest = ListOptions(diagnose=False, newest_first=True, limit=MAX_COUNTED + 1)
        counts, has_all_counts = _counts(service.ls(None, scope, newest))
    has_more, rows = len(rows) > PODS_PER_PAGE, rows[:PODS_PER_PAGE][:: -1 if before else 1]

    def link(name: str, at: int) -> dict[str, str] | None:
        return {name: _position_text(rows[at])} if rows else None

    return {
        "period": period,
        "total": has_all_counts and (counts[cause] if cause else counts.total()),
        "counts": dict(counts.most_common()),
        "has_all_counts": has_all_counts,
        "items": rows,
        "has_clusters": any(row.cluster for row in rows),
        "previous": (has_more if before else after) and link("before", 0),
        "next": (before or has_more) and link("after", -1),
    }


def list_values(service: QueryService, parameters: Parameters, path: str) -> dict[str, object]:
    """Give the template's values for `/`, the failures, or for `/pods`."""
    cause = parameters.parsed("cause", _parse_cause)
    values = (_failures if path == "/" else _pods)(service.for_one_page(), parameters, cause)
    return values | {
        "namespaces": sorted(name for name in service.namespaces() if not name.startswith("_")),
        "with_filters": partial(url, path, **parameters.only(*FILTERS)),
        "links_of": RunLinks.of_workload,
        "pod_links_of": RunLinks.of_pod,
    }


def report_values(service: QueryService, parameters: Parameters) -> dict[str, object]:
    period, scope = next(periods(parameters, (REPORT_PERIOD,)))
    options = ReportOptions(by=parameters.parsed("by", grouping) or "workload", limit=REPORT_ROWS)
    report = service.report(None, scope, options)
    return {"report": report, "period": period, "links": RunLinks(cluster=scope.cluster)}
