"""Moved to `results` and `systems.clearml`."""

from afterpod.history.results import LATE_LINES_SECONDS as LATE_LINES_SECONDS
from afterpod.history.systems.clearml import WORKLOAD_PREFIX as WORKLOAD_PREFIX
