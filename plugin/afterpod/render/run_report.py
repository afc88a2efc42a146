"""The answer to `report` as a table, as CSV, and as the figures of its page."""

import csv
import io
import re
from typing import NamedTuple

from msgspec.structs import asdict

from afterpod.query.model import RunReport, Totals
from afterpod.render.tables import Cell, Styled, clock, table
from afterpod.render.terminal import printable
from afterpod.render.why_phrases import cut
from afterpod.runtime import times

BLAMES = ("workload", "cluster", "unknown")
MAX_ERROR_CHARACTERS = 80
# Where a spreadsheet would begin a formula: at a cell's start, or after a `;`, which separates
# cells in many locales. https://owasp.org/www-community/attacks/CSV_Injection
_FORMULA = re.compile(r"""(^|[;\t])(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])""")


def _hours(hours: float) -> str | None:
    return f"{hours:,.{2 if hours < 100 else 0}f}" if hours else None


def header_of(report: RunReport) -> list[str]:
    counts = ["runs", "succeeded", "failed", "rate", "cancelled", "running", "pending"]
    hours = ["GPU hours", "GPU lost", "CPU hours", "CPU lost"]
    return ["namespace", report.by.removeprefix("label:"), *counts, *hours, "blame", "top error"]


def cells_of(row: Totals, by: str) -> list[str | None]:
    blames = (f"{n:,} {blame}" for blame in BLAMES if (n := row.failed_by_blame.get(blame)))
    return [
        row.namespace,
        cut(row.key, MAX_ERROR_CHARACTERS) if by == "error" else row.key,
        *(f"{count:,}" for count in (row.runs, row.succeeded, row.failed)),
        None if row.failure_rate is None else f"{row.failure_rate:.1%}",
        *(f"{n:,}" if n else None for n in (row.cancelled, row.running, row.pending)),
        *map(_hours, (row.gpu_hours, row.gpu_hours_lost, row.cpu_hours, row.cpu_hours_lost)),
        ", ".join(blames),
        None if by == "error" else cut(row.top_error or "", MAX_ERROR_CHARACTERS),
    ]


def as_text(report: RunReport) -> str:
    rows: list[list[Cell]] = [[*cells_of(row, report.by)] for row in report.rows]
    rows.append([Styled(text or "", "bold") for text in cells_of(report.total, report.by)])
    lines = table([name.upper() for name in header_of(report)], rows)
    if more := report.row_count - len(report.rows):
        lines.append(f"The total includes {more:,} more, which --all lists too.")
    return "\n".join(lines) + "\n"


def as_csv(report: RunReport) -> str:
    def cells(row: Totals) -> dict[str, object]:
        fields = asdict(row)
        blames = fields.pop("failed_by_blame")
        fields |= {f"failed_by_blame.{blame}": blames.get(blame, 0) for blame in BLAMES}
        return {
            name: _FORMULA.sub(r"\1'", printable(value)) if isinstance(value, str) else value
            for name, value in fields.items()
        }

    writer = csv.DictWriter(text := io.StringIO(), cells(report.total), lineterminator="\n")
    writer.writeheader()
    writer.writerows(map(cells, report.rows))
    return text.getvalue()


class Chart(NamedTuple):
    title: str
    top: str  # the value of the highest bar
    # Each part's left edge, width, top and height in per cent, its series, and its tooltip.
    bars: list[tuple[float, float, float, float, str, str]]
    first: str
    last: str


def charts_of(report: RunReport) -> list[Chart]:
    """Failures by blame, and the hours that they lost, over time."""
    periods, seconds = report.periods, report.period_seconds
    unit, length = ("day", 10) if seconds > 3600 else ("hour", 16)
    names = [clock(period.key)[:length] for period in periods]
    places = [times.seconds_between(periods[0].key, each.key) / seconds for each in periods]
    series: dict[str, list[dict[str, float]]] = {
        "Failed runs": [{b: each.failed_by_blame.get(b, 0) for b in BLAMES} for each in periods],
        "GPU hours lost": [{"lost": each.gpu_hours_lost} for each in periods],
        "CPU hours lost": [{"lost": each.cpu_hours_lost} for each in periods],
    }
    charts = []
    for title, stacks in series.items():
        if not (top := max((sum(stack.values()) for stack in stacks), default=0)):
            continue
        bars, slot = [], 100 / (places[-1] + 1)
        width = min(slot * 0.8, 6)
        for name, place, stack in zip(names, places, stacks, strict=True):
            left, above = (place + 0.5) * slot - width / 2, 100.0
            for part, value in filter(lambda each: each[1], stack.items()):
                above -= (height := 100 * value / top)
                bars.append((left, width, above, height, part, f"{name}: {value:,.6g} {part}"))
        charts.append(Chart(f"{title} per {unit}", f"{top:,.6g}", bars, names[0], names[-1]))
    return charts
