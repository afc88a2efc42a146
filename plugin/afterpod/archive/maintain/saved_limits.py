"""Settles the limits of a start, so that leaving out a setting never deletes anything."""

import contextlib
import logging
import time
from dataclasses import replace
from pathlib import Path

from afterpod.archive import layout
from afterpod.archive.maintain import failed_logs
from afterpod.archive.maintain.expiry_plan import EXPIRE_AT, disk_room, stored_files
from afterpod.archive.maintain.retention_status import RetentionStatus
from afterpod.archive.write.writer_settings import (
    DEFAULT_MAX_AGE,
    DEFAULT_MAX_SIZE,
    NamespaceRule,
    RetentionSettings,
)

log = logging.getLogger("afterpod")


def _keeps_more(limit: float | None, than: float) -> bool:
    """0 is no limit, and None leaves the other in force."""
    return limit is not None and than != 0 and (limit == 0 or limit > than)


def _implied_by_files(root: Path, writer: str) -> RetentionStatus:
    """Replace limits that were lost, as in a restore: a default that the files exceed is off."""
    files: list[layout.File] = []
    for folder in layout.folders(root):
        with contextlib.suppress(OSError):
            files += [
                f for f in layout.files_in(root, folder) if failed_logs.owner(f.writer) == writer
            ]
    stored = stored_files(files)
    is_larger = sum(each.size for each in stored) > DEFAULT_MAX_SIZE * EXPIRE_AT
    is_older = any(time.time() - each.written > DEFAULT_MAX_AGE for each in stored)
    return RetentionStatus(0 if is_larger else DEFAULT_MAX_SIZE, 0 if is_older else DEFAULT_MAX_AGE)


def _longer_rules(
    rules: tuple[NamespaceRule, ...], limits: RetentionSettings
) -> tuple[NamespaceRule, ...]:
    """Keep of the rules only the ages that are longer than the general ones."""
    longest = limits.max_age and max(limits.max_age, limits.failed_max_age or 0)
    kept = tuple(
        NamespaceRule(
            rule.namespace,
            rule.max_age if _keeps_more(rule.max_age, limits.max_age) else None,
            failed_max_age=rule.failed_max_age
            if _keeps_more(rule.failed_max_age, longest)
            else None,
        )
        for rule in rules
    )
    return kept if any(rule != NamespaceRule(rule.namespace) for rule in kept) else ()


def in_force(root: Path, writer: str, given: RetentionSettings) -> RetentionSettings:
    """A limit that is not given keeps its last value, if the default would delete more."""
    saved = RetentionStatus.load(root, writer) or _implied_by_files(root, writer)
    limits = given
    if given.max_age is DEFAULT_MAX_AGE and _keeps_more(saved.max_age, given.max_age):
        limits = replace(limits, max_age=saved.max_age)
    if given.max_size is DEFAULT_MAX_SIZE and _keeps_more(saved.max_size, given.max_size):
        limits = replace(limits, max_size=saved.max_size)
    if given.failed_max_age is None and _keeps_more(saved.failed_max_age, limits.max_age):
        limits = replace(limits, failed_max_age=saved.failed_max_age)
    is_less = saved.min_free is not None and saved.min_free < disk_room(root, given)[1]
    if given.min_free is None and is_less:
        limits = replace(limits, min_free=saved.min_free)
    if not given.namespace_limits:
        limits = replace(limits, namespace_limits=_longer_rules(saved.namespace_limits, limits))
    for name, value in vars(limits).items():
        if value != getattr(given, name):
            log.warning(
                "--%s is not given, and its default would delete what this archive has kept, so "
                "%s until you give it",
                name.replace("_", "-"),
                "its last value holds" if value else "there is no such limit",
            )
    return limits
