"""The answer to `report`."""

from msgspec import Struct, field


class Totals(Struct, kw_only=True, gc=False):
    """One row. A run of which the archive has no status is in `runs`, and in no state."""

    key: str
    namespace: str | None = None  # of a workload
    runs: int = 0
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0
    running: int = 0
    pending: int = 0
    failure_rate: float | None = None  # among those that succeeded or failed
    gpu_hours: float = 0
    gpu_hours_lost: float = 0
    cpu_hours: float = 0
    cpu_hours_lost: float = 0
    failed_by_blame: dict[str, int] = field(default_factory=dict)
    top_error: str | None = None
    top_error_runs: int = 0


class RunReport(Struct):
    by: str
    rows: list[Totals]  # most failures first
    row_count: int  # with those past the limit
    total: Totals
    # The failures of each hour or day, by when they ended, with the period's start as the key.
    periods: list[Totals]
    period_seconds: int
