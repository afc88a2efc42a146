"""Moved to `runs/`."""

from afterpod.runs.workload_verdict import *  # noqa: F403
