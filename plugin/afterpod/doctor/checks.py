"""The list of checks, and the function that runs them."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from afterpod.doctor import findings, storage
from afterpod.doctor.cluster_access import ClusterAccess
from afterpod.doctor.findings import Finding
from afterpod.doctor.missing_logs import DEFAULT_SECONDS, check_logs
from afterpod.doctor.node_files import check_holding
from afterpod.doctor.notifications import check_destinations
from afterpod.doctor.writer_health import check_process
from afterpod.pipeline import RunSettings
from afterpod.runtime.errors import AfterpodError
from afterpod.runtime.settings import duration, one_of, setting

CHECKS = ("cluster", "permissions", "archive", "disk", "holding", "process", "logs", "notify")


@dataclass(frozen=True)
class DoctorSettings:
    last: float = setting(
        DEFAULT_SECONDS, "Look this far back for missing logs. [default: 24h]", "AGE", duration
    )
    logs_in: tuple[Path, ...] = setting((), "Also look for logs in this archive.", "DIR", Path)
    notify_test: bool = setting(False, "Send a test message to each destination of --notify.")
    skip: tuple[str, ...] = setting(
        (), f"Skip a check: one of {', '.join(CHECKS)}.", "CHECK", one_of(*CHECKS)
    )


def run_checks(doctor: DoctorSettings, settings: RunSettings) -> bool:
    """Print the findings of each check, and return whether all passed."""
    access = ClusterAccess(settings)
    # These are generators, so a check that is skipped does nothing.
    checks = {
        "cluster": access.check_connection(),
        "permissions": access.check_permissions(),
        "archive": storage.check_archive(settings),
        "disk": storage.check_disk(settings),
        "holding": check_holding(settings),
        "process": check_process(settings),
        "logs": check_logs([settings.writer.archive, *doctor.logs_in], doctor.last),
        "notify": check_destinations(settings.notify, doctor.notify_test),
    }
    passed = [
        findings.show(name, _guarded(checks[name])) for name in CHECKS if name not in doctor.skip
    ]
    return all(passed)


def _guarded(check: Iterator[Finding]) -> Iterator[Finding]:
    """Turn an error into a failed finding, so that the remaining checks still run."""
    try:
        yield from check
    except OSError as error:
        fix = "run doctor as the user that runs afterpod, or give that user access"
        yield findings.failure(f"cannot read {error.filename}: {error.strerror}", fix)
    except AfterpodError as error:
        yield findings.failure(str(error), "run `afterpod verify` to list what is damaged")
