"""The output of `verify`, `purge` and `usage`."""

from collections.abc import Iterable

import click

from afterpod.archive.maintain.purger import Removal
from afterpod.archive.maintain.usage import ArchiveUsage, Budget
from afterpod.archive.maintain.verifier import Verification
from afterpod.render.tables import clock, paint, section, table
from afterpod.render.terminal import printable
from afterpod.runtime.settings import size_text
from afterpod.runtime.times import duration_text


def show_verification(totals: Verification) -> int:
    """Print the verdict, and return the exit code."""
    if problem := totals.index_problem:
        click.echo(f"afterpod: cannot rebuild the index ({problem}); readers will scan", err=True)
    click.echo(
        f"{'DAMAGED' if totals.faults else 'ok'}: {totals.records:,} records in {totals.files:,} "
        f"files; rebuilt the index of {totals.reindexed:,}"
    )
    return int(totals.faults > 0)


def show_removals(removals: Iterable[Removal], dry_run: bool, err: bool = False) -> int:
    """Print each removal as it happens and then the total, and return the exit code."""
    total = problems = 0
    for file, count, problem, _ in removals:
        total += count
        if count or not problem:
            click.echo(printable(f"{file.path}: {count:,} records"), err=err)
        if problem:
            problems += 1
            click.echo(printable(f"afterpod: {problem}"), err=True)
    done = "would remove" if dry_run else "removed"
    click.echo(f"{done} {total:,} records" if total else "nothing to remove", err=err)
    return int(problems > 0)


def _budget_lines(budget: Budget) -> list[str]:
    allowed = f"of {size_text(budget.max_size)}" if budget.max_size else "with no known limit"
    age = f"--max-age is {duration_text(budget.max_age_seconds)}" if budget.max_age_seconds else ""
    parts = [f"writer {budget.writer}: {size_text(budget.bytes)} {allowed}", age]
    if budget.holds_seconds is not None:
        parts.append(f"at this rate the budget holds {duration_text(budget.holds_seconds)}")
    if budget.full_in_seconds:
        parts.append(f"it is full in {duration_text(budget.full_in_seconds)}")
    warnings = [paint(f"  warning: {budget.warning}", "yellow")] if budget.warning else []
    return ["; ".join(filter(None, parts)), *warnings]


def usage_text(usage: ArchiveUsage) -> str:
    if not usage.namespaces:
        return "no records\n"
    lines = table(
        ("NAMESPACE", "SIZE", "LOGS", "EVENTS", "LINES", "OLDEST", "LINES/DAY", "GZIPPED/DAY"),
        [
            (
                each.namespace,
                *map(size_text, (each.bytes, each.log_bytes, each.event_bytes)),
                f"{each.lines:,}",
                each.oldest and clock(each.oldest),
                f"{each.lines_per_day:,}",
                size_text(each.bytes_per_day),
            )
            for each in usage.namespaces
        ],
    )
    noisiest = [
        (each.namespace, each.workload, f"{each.lines:,}", size_text(each.bytes))
        for each in usage.workloads
    ]
    header = "NAMESPACE", "WORKLOAD", "LINES", "SIZE"
    lines += section("Noisiest in the last day", table(header, noisiest) if noisiest else [])
    lines += section("Budget", [line for each in usage.writers for line in _budget_lines(each)])
    return "".join(f"{line}\n" for line in lines)
