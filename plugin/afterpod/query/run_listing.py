"""Lists the runs of one name from the run table, without loading them."""

from functools import partial

from afterpod.query.archives import Archives
from afterpod.query.model import OtherRun, Target
from afterpod.query.names import hidden_uids
from afterpod.query.table_update import ask_table
from afterpod.runs.table import RunTable


def _in_table(archives: Archives, target: Target, limit: int, table: RunTable) -> list[OtherRun]:
    folder = table.folder
    where, values = archives.row_filter(folder, "began")
    where += " AND series = :series AND is_pod = :is_pod AND name NOT LIKE 'cronjob/%'"
    values |= {"series": str(target), "is_pod": not target.kind, "limit": limit}
    rows = table.select(
        "runs",
        "began, uid, cluster, cause",
        f"{where} AND began <= :until",
        "ORDER BY began DESC LIMIT :limit",
        until=archives.scope.period.last,
        **values,
    )
    hidden = hidden_uids(archives, table)
    return [
        OtherRun(namespace=folder, cluster=cluster, uid=uid, began=began, cause=cause)
        for began, uid, cluster, cause in rows.fetchall()
        if uid not in hidden
    ]


def newest_runs(archives: Archives, target: Target, limit: int) -> list[OtherRun]:
    ask = partial(_in_table, archives, target, limit)
    runs = [run for folder in archives.all_folders() for run in ask_table(archives, folder, ask)]
    return sorted(runs, key=lambda run: run.began, reverse=True)[:limit]
