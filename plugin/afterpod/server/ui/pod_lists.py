"""The list of failures, grouped by error, and the list of all pods."""

import functools
import math
from collections import Counter, defaultdict
from dataclasses import replace
from typing import NamedTuple

from afterpod.causes import CAUSES
from afterpod.history.objects import Selector
from afterpod.query.model import FailureGroup, Row, count, parse_time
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


def _status(row: Row) -> str:
    return row.cause or row.trouble or "unfinished"


def _parse_cause(text: str) -> str:
    if text not in (known := [*CAUSES, "unfinished"]):
        raise ValueError(f"{text!r} is not a cause: choose from {', '.join(sorted(known))}")
    return text


def _find_rows(
    service: QueryService, parameters: Parameters, only_failed: bool
) -> tuple[list[Row], str]:
    """List the pods that pass all filters but `cause`, and say which period that covers."""
    scope = replace(
        parameters.scope,
        selector=parameters.parsed("selector", Selector.parse) or Selector(),
        until=parameters.parsed("until", parse_time),
    )
    for period in [parameters["since"]] if parameters["since"] else DEFAULT_PERIODS:
        since = None
        if period != ALL_TIME:
            since = Parameters({"since": period}).parsed("since", parse_time)
        if since and scope.until and since > scope.until:
            if parameters["since"]:
                raise UsageError("the period is empty: `since` is later than `until`")
            continue
        scope = replace(scope, since=since)
        if rows := service.ls(None, scope, only_failed=only_failed, diagnose=only_failed):
            return rows, period
    return [], period


def _cards(rows: list[Row]) -> list[Card]:
    """Make a card of each group: the largest first, and among equals the latest."""
    by_uid = {row.uid: row for row in rows if row.uid}
    without_uid = defaultdict(list)  # such as a workload that never got a pod
    for row in rows:
        if not row.uid:
            (own,) = QueryService.groups([row])
            without_uid[own.signature or own.cause].append(row)
    cards = []
    for group in QueryService.groups(rows):
        members = [by_uid[uid] for uid in group.uids]
        if group.count > len(members):
            members += without_uid[group.signature or group.cause]
        by_run = defaultdict(list)
        for row in sorted(members, key=_last_seen, reverse=True):
            by_run[RunLinks.of_workload(row)].append(row)
        runs = [AffectedRun(*each) for each in by_run.items()]
        last_seen = max(map(_last_seen, members))
        cards.append(Card(group, runs, last_seen, by_uid.get(group.uid or "", members[0])))
    cards.sort(key=lambda card: card.last_seen, reverse=True)
    return sorted(cards, key=lambda card: (card.group.is_consequence, -card.group.count))


def list_values(service: QueryService, parameters: Parameters, path: str) -> dict[str, object]:
    """Give the template's values for `/`, the failures, or for `/pods`."""
    only_failed = path == "/"
    cause = parameters.parsed("cause", _parse_cause)
    found, period = _find_rows(service, parameters, only_failed)
    rows = [row for row in found if cause in (None, _status(row))]
    items: list[Card] | list[Row] = _cards(rows) if only_failed else rows[::-1]
    size = GROUPS_PER_PAGE if only_failed else PODS_PER_PAGE
    pages = max(math.ceil(len(items) / size), 1)
    page = min(parameters.parsed("page", count) or 1, pages)
    return {
        "rows": rows,
        "items": items[(page - 1) * size : page * size],
        "reasons": sum(isinstance(x, Card) and not x.group.is_consequence for x in items),
        "page": page,
        "pages": pages,
        "period": period,
        "causes": Counter(map(_status, found)).most_common(),
        "namespaces": sorted(name for name in service.namespaces() if not name.startswith("_")),
        "with_filters": functools.partial(url, path, **parameters.only(*FILTERS)),
        "links_of": RunLinks.of_workload,
        "pod_links_of": RunLinks.of_pod,
    }
