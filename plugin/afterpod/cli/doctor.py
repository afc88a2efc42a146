import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import click

from afterpod.cli.flags import takes
from afterpod.doctor import findings, storage
from afterpod.doctor.cluster_access import Access
from afterpod.doctor.findings import Finding
from afterpod.doctor.missing_logs import DEFAULT_SECONDS, missing_logs
from afterpod.doctor.node_files import holding
from afterpod.doctor.writer_health import process
from afterpod.pipeline import RunSettings
from afterpod.runtime.errors import AfterpodError
from afterpod.runtime.settings import duration, setting

CHECKS = ("cluster", "permissions", "archive", "disk", "holding", "process", "logs")


def _check_name(text: str) -> str:
    if text not in CHECKS:
        raise ValueError(f"{text!r} is not one of {', '.join(CHECKS)}")
    return text


@dataclass(frozen=True)
class DoctorSettings:
    last: float = setting(
        DEFAULT_SECONDS, "Look this far back for missing logs. [default: 24h]", "AGE", duration
    )
    logs_in: tuple[Path, ...] = setting((), "Another archive that has logs.", "DIR", Path)
    skip: tuple[str, ...] = setting(
        (), f"Leave out one of {', '.join(CHECKS)}.", "CHECK", _check_name
    )


def _guarded(check: Callable[[], Iterator[Finding]]) -> Iterator[Finding]:
    """One check's trouble must not hide what the others find."""
    try:
        yield from check()
    except OSError as error:
        mend = "run doctor as the user that runs afterpod, or give that user access"
        yield findings.failure(f"cannot read {error.filename}: {error.strerror}", mend)
    except AfterpodError as error:
        yield findings.failure(str(error), "`afterpod verify` lists what is damaged")


@click.command()
@takes(DoctorSettings, RunSettings)
def command(own: DoctorSettings, settings: RunSettings) -> None:
    """Check that `run` can work with these settings, and that logs arrive.

    Give it the same flags, user and machine as `run`. It exits 1 if a check fails.
    """
    access = Access(settings)
    checks: dict[str, Callable[[], Iterator[Finding]]] = {
        "cluster": access.connection,
        "permissions": access.permissions,
        "archive": lambda: storage.folder(settings),
        "disk": lambda: storage.budget(settings),
        "holding": lambda: holding(settings),
        "process": lambda: process(settings),
        "logs": lambda: missing_logs([settings.writer.archive, *own.logs_in], own.last),
    }
    passed = [
        findings.show(name, _guarded(checks[name])) for name in CHECKS if name not in own.skip
    ]
    sys.exit(0 if all(passed) else 1)
