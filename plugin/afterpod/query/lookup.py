"""Finds the runs of a target, without loading all the history of its name."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from afterpod.query.archives import Archives, Extent
from afterpod.query.loader import Loader
from afterpod.query.table_update import ask_table
from afterpod.runs.keys import Keys
from afterpod.runs.pods import TRAILING_SECONDS
from afterpod.runs.record_set import OlderRuns, number_attempts
from afterpod.runs.rows import OPEN
from afterpod.runs.scope import TimeRange
from afterpod.runs.table import BARE_NAME, RunTable
from afterpod.runs.targets import Target
from afterpod.runs.workload_runs import WorkloadRun, runs_in

# Of a name with more runs, only these newest are loaded. No answer compares more of them.
LOADED_RUNS = 22
_OF_SERIES = "series = :series AND NOT is_pod AND name NOT LIKE 'cronjob/%'"
_UID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


@dataclass
class Found:
    target: Target  # with the kind that a bare name turned out to have
    runs: list[WorkloadRun]  # oldest first
    keys: Keys  # a new record that has none of these changes nothing


class _Newest(NamedTuple):
    period: TimeRange
    cut: set[str | None]  # the uids of the older runs that reach into it
    older: OlderRuns


def _newest_runs(archives: Archives, table: RunTable, target: Target) -> _Newest | None:
    scope = archives.scope
    where, values = archives.row_filter(table.folder, "began")
    where = f"{_OF_SERIES} AND {where} AND began <= :until"
    values |= {"series": str(target), "since": scope.period.first, "until": scope.period.last}

    def newest(condition: str) -> list[tuple[str, str]]:
        rest = f"ORDER BY began DESC LIMIT {LOADED_RUNS}"
        return table.select("runs", "began, last", condition, rest, **values).fetchall()

    if not (runs := newest(f"{where} AND last >= :since") or newest(where)):
        return None
    last = max(last for _, last in runs) if scope.until else OPEN
    period = TimeRange(runs[-1][0], last).widened(TRAILING_SECONDS)
    values |= {"edge": runs[-1][0], "first": period.first}
    older = f"{where} AND began < :edge"
    counts = table.select("runs", "count(*), total(last >= :since)", older, **values).fetchall()
    # A `+` keeps SQLite from using that column's index, which would scan the whole series.
    cut = table.select("runs", "uid", f"+{older} AND last >= :first", **values)
    count, active = (int(sum(column)) for column in zip(*counts, strict=True))
    rest = "ORDER BY began DESC LIMIT 1"
    found = table.select("runs", "uid, began", f"{older} AND cause = 'succeeded'", rest, **values)
    success = next((uid for uid, _ in found.fetchall()), None)
    return _Newest(period, {uid for (uid,) in cut}, OlderRuns(count, active, success))


def has_many_runs(archives: Archives, target: Target, folder: str) -> bool:
    """Going by the stored table alone, since the answer only chooses the cheaper way."""

    def count(table: RunTable) -> int:
        rest = f"LIMIT {LOADED_RUNS + 1}"
        return len(table.select("runs", "1", _OF_SERIES, rest, series=str(target)).fetchall())

    return bool(target.kind) and ask_table(archives, folder, count, may_be_stale=True) > LOADED_RUNS


def _workloads_named(archives: Archives, name: str) -> set[str]:
    def ask(table: RunTable) -> set[str]:
        where, values = archives.row_filter(table.folder, "began")
        where, values["name"] = f"{where} AND NOT is_pod", name
        named = table.select("runs", "DISTINCT name", f"{where} AND {BARE_NAME} = :name", **values)
        of_cron_job = f"{where} AND series = 'cronjob/' || :name"
        rows = [*named, *table.select("runs", "series", of_cron_job, "LIMIT 1", **values)]
        return {each for (each,) in rows}

    return {each for folder in archives.all_folders() for each in ask_table(archives, folder, ask)}


class Lookup:
    """Finds a target's runs again and again, reading only what is new.

    Unless `is_exact`, a name that no pod has means the only workload that has it.
    """

    def __init__(self, archives: Archives, target: Target, is_exact: bool = False) -> None:
        self._archives = archives
        self._may_be_workload = not (is_exact or target.kind or _UID.fullmatch(target.name))
        self._begin(target)

    def _begin(self, target: Target) -> None:
        archives, self._target = self._archives, target
        self._newest: dict[str, _Newest] = {}
        for folder in () if archives.scope.filters_pods else archives.all_folders():
            if has_many_runs(archives, target, folder) and (
                newest := ask_table(archives, folder, lambda t: _newest_runs(archives, t, target))
            ):
                self._newest[folder] = newest
        periods = {folder: newest.period for folder, newest in self._newest.items()}
        self.loader = Loader(archives, target, periods)

    def find(self, added: Iterable[Extent] | None = None) -> Found:
        """Find the runs that began by `--until`, each with the pods that the scope selects."""
        record_set, scope, selected = self.loader.load(added), self._archives.scope, []
        if self._may_be_workload and not (record_set.pods or record_set.unassigned):
            name = self._target.name
            if len(workloads := _workloads_named(self._archives, name)) != 1:
                return Found(self._target, [], Keys(self.loader.keys.exact, f"/{name}"))
            self._may_be_workload = False
            self._begin(Target.parse(workloads.pop()))
            return self.find()
        record_set.older_runs = {folder: each.older for folder, each in self._newest.items()}
        until = scope.period.last
        for run in runs_in(record_set, self._target):
            if (newest := self._newest.get(run.namespace)) and run.uid in newest.cut:
                continue
            all_pods = record_set.by_creation(run.pods)
            number_attempts(all_pods)
            run.pods = [pod for pod in all_pods if scope.selects(pod) and pod.created <= until]
            run.is_narrowed = len(run.pods) < len(all_pods)
            is_kept = not all_pods and not scope.filters_pods and run.began <= until
            if run.pods or is_kept:
                selected.append(run)
        names = (key for run in selected for pod in run.pods for key in (pod.name, *pod.uids))
        keys = self.loader.keys.including([*self.loader.owners.exact, *names])
        return Found(self._target, sorted(selected, key=lambda run: run.rank), keys)


def find(archives: Archives, target: Target, is_exact: bool = False) -> Found:
    return Lookup(archives, target, is_exact).find()
