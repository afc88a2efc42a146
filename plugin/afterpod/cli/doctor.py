"""`doctor`: flags for the checks in afterpod.doctor."""

import sys

import click

from afterpod.cli.flags import GroupedCommand, takes
from afterpod.doctor.checks import DoctorSettings, run_checks
from afterpod.pipeline import RunSettings


@click.command(cls=GroupedCommand)
@takes(DoctorSettings, RunSettings)
def command(doctor: DoctorSettings, settings: RunSettings) -> None:
    """Check that `run` can work with these settings, and that logs arrive.

    Use the same flags, user and machine as for `run`. It exits 1 if a check fails.
    """
    sys.exit(0 if run_checks(doctor, settings) else 1)
