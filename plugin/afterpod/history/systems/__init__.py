"""All that afterpod knows about particular systems: a file for each, and this list of them."""

import re
from collections.abc import Iterable

from afterpod.history.systems import (
    airflow,
    argo,
    clearml,
    dagster,
    determined,
    github,
    gitlab,
    jobset,
    kubeflow,
    kubernetes,
    kueue,
    prefect,
    ray,
    serving,
    spark,
    tekton,
    volcano,
)
from afterpod.history.systems.definitions import System
from afterpod.records import Record, Reference

# The first row that matches wins, so the systems that build on Jobs come before Kubernetes' own.
SYSTEMS = (
    clearml.CLEARML, determined.DETERMINED, kubeflow.KUBEFLOW, jobset.JOBSET, volcano.VOLCANO,
    argo.ARGO, airflow.AIRFLOW, spark.SPARK, serving.SERVING, ray.RAY, tekton.TEKTON,
    gitlab.GITLAB, github.GITHUB, dagster.DAGSTER, prefect.PREFECT, kueue.KUEUE,
    kubernetes.SERVICES, kubernetes.JOBS,
)  # fmt: skip

OWNER_KINDS = tuple(owner for system in SYSTEMS for owner in system.owners)
KIND_ALIASES = {alias: kind for system in SYSTEMS for alias, kind in system.aliases.items()}
NAME_PARTS = {kind: part for system in SYSTEMS for kind, part in system.name_parts.items()}
NAMESAKES = {system.namesake for system in SYSTEMS if system.namesake}
NO_SYSTEM = System()
_ADOPTERS = {system.adopter: system.kinds[0] for system in SYSTEMS if system.adopter}
_CHILD_FINDERS = [system.child_workload for system in SYSTEMS if system.child_workload]
_REWORDERS = [system.reworded for system in SYSTEMS if system.reworded]
_BY_KIND = {kind: system for system in SYSTEMS for kind in system.kinds}


def system_of(workload: str | None) -> System:
    return _BY_KIND.get((workload or "").partition("/")[0], NO_SYSTEM)


def reworded(reason: str | None, message: str) -> str:
    return next(filter(None, (reword(reason, message) for reword in _REWORDERS)), message)


def hint_for(target: str) -> str | None:
    for pattern, hint in (row for system in SYSTEMS for row in system.hints.items()):
        if match := re.match(pattern, target):
            return match.expand(hint)
    return None


def adopter_in(owners: Iterable[Reference] | None) -> tuple[str, str | None] | None:
    """The workload and uid of the owner that takes what it owns into its own run."""
    for owner in owners or ():
        if owner.kind in _ADOPTERS:
            return f"{_ADOPTERS[owner.kind]}/{owner.name}", owner.uid
    return None


def child_workload_of(record: Record) -> str | None:
    for find in _CHILD_FINDERS:
        if found := find(record):
            return found
    return None
