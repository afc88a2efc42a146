"""Moved to `runs/`."""

from afterpod.runs.workload_runs import *  # noqa: F403
