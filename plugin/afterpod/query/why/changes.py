"""Compares a failed run with the last one of the same workload or CronJob that succeeded."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import Any, Literal

from afterpod.query.archives import Archives
from afterpod.query.lookup import find
from afterpod.records import Job, Part, Spec, folder_of
from afterpod.runs.keys import Keys
from afterpod.runs.pods import ArchivedPod
from afterpod.runs.scope import Scope, TimeRange
from afterpod.runs.targets import Target
from afterpod.runs.workload_runs import WorkloadRun
from afterpod.runs.workload_verdict import judge_workload
from afterpod.runtime import times

# Controllers set these anew for each run or pod.
_GENERATED_LABEL = re.compile(
    r"(?:.*[/.])?(?:[\w-]*(?:uid|hash|index|attempt)|job-name|job-key|pod-name)"
)
# The last success is usually recent, and a CronJob can have a long history.
_LOOKBACK_SECONDS = (3600, 2 * 86400, 1e10)
_MAY_BE_COMPLETE = re.compile(b'"Complete"').search
# What `_changes` covers for every pod, and the names that controllers make for each.
_NOT_FROM_SPECS = {"image", "resources", "nodeName", "hostname", "subdomain"}
# Of the same start of two long values, so that the difference is in sight.
_SHARED_CHARACTERS = 80


class Change(Part, kw_only=True):
    field: Literal["container", "image", "digest", "request", "limit", "label", "node", "spec"]
    container: str | None = None
    key: str | None = None  # the resource, the label, or the place in the spec
    before: str | None = None
    after: str | None = None


class LastSuccess(Part, kw_only=True):
    pod: str  # the one that was compared
    uid: str | None = None
    workload: str | None = None
    ended: str | None = None
    changes: list[Change]
    compared_specs: bool = False


def earlier_job(archives: Archives, pod: ArchivedPod) -> str | None:
    """Find the uid of the last complete Job with the same name or CronJob as the pod's Job."""
    if not pod.jobs:
        return None
    job = pod.jobs[0]
    cron = next((owner for owner in job.owners or () if owner.kind == "CronJob"), None)
    target = Target(cron.name, "cronjob") if cron else Target(job.object.name, "job")
    keys = Keys([str(target)])
    # Only a CronJob's runs can overlap. This spares reading a large Job's own records again.
    until = pod.created if cron else min(job.time, pod.created)
    period, folders = TimeRange(until), [folder_of(pod.namespace)]
    for seconds in _LOOKBACK_SECONDS:
        period = TimeRange(times.shifted(until, -seconds), period.first)
        if complete := [
            record
            for record in archives.search(keys, folders, period, _MAY_BE_COMPLETE)
            if isinstance(record, Job) and (record.condition, record.status) == ("Complete", None)
            if record.cluster == pod.cluster
        ]:
            return max(complete, key=lambda record: record.time).object.uid
    return None


def earlier_successes(
    archives: Archives, run: WorkloadRun, others: list[WorkloadRun], pod: ArchivedPod
) -> list[ArchivedPod]:
    """The pods that succeeded in the last successful run."""

    def succeeded(pods: list[ArchivedPod]) -> list[ArchivedPod]:
        return [each for each in pods if each.cause == "succeeded" and each.created < pod.created]

    if run.is_pod and (namesakes := succeeded(run.pods)):
        return namesakes[-1:]
    for other in reversed(others):
        is_same_place = (other.cluster, other.namespace) == (run.cluster, run.namespace)
        if is_same_place and judge_workload(other).cause == "succeeded":
            return succeeded(other.pods)
    unfiltered = archives.with_scope(Scope(namespace=(pod.namespace,), cluster=pod.cluster))
    older = run.record_set.older_runs.get(pod.namespace)
    uid = older.last_success if older else earlier_job(unfiltered, pod)
    runs = find(unfiltered, Target(uid)).runs if uid else []
    return succeeded(runs[-1].pods) if runs else []


def _differences(
    before: Mapping[str, str] | None, after: Mapping[str, str] | None
) -> Iterator[tuple[str, str | None, str | None]]:
    before, after = before or {}, after or {}
    for key in sorted({*before, *after}):
        if before.get(key) != after.get(key):
            yield key, before.get(key), after.get(key)


def _digest(pod: ArchivedPod, container: str) -> str | None:
    statuses = (c for state in reversed(pod.states) for c in state.containers)
    return next((c.image_digest for c in statuses if c.name == container and c.image_digest), None)


def _chosen_labels(pod: ArchivedPod) -> dict[str, str]:
    own_ids = {pod.name, pod.uid, *(x for owner in pod.owners for x in (owner.name, owner.uid))}
    # A Job's name is a fair value for a user's label, but a CronJob's Jobs all have their own.
    own_ids -= {owner.name for owner in pod.owners if not (pod.jobs and pod.jobs[0].owners)}
    return {
        key: value
        for key, value in (pod.labels or {}).items()
        if value not in own_ids and not _GENERATED_LABEL.fullmatch(key)
    }


def _fields(value: Any, place: str) -> Iterator[tuple[str, str]]:
    """Flatten a spec. A list of named items is compared by name, and any other as a whole."""
    if isinstance(value, list) and all(isinstance(x, dict) and "name" in x for x in value):
        for each in value:
            own = {key: item for key, item in each.items() if key != "name"}
            yield from _fields(own.get("value", own), f"{place}[{each['name']}]")
    elif isinstance(value, dict) and value:
        for key in value.keys() - _NOT_FROM_SPECS:
            yield from _fields(value[key], f"{place}.{key}")
    elif isinstance(value, list) and all(isinstance(each, str) for each in value):
        yield place, shlex.join(value)
    else:
        yield place, value if isinstance(value, str) else json.dumps(value)


def _spec_changes(good: Spec, bad: Spec) -> Iterator[Change]:
    old, new = (dict(_fields(each.manifest.get("spec"), "spec")) for each in (good, bad))
    for key, before, after in _differences(old, new):
        pairs = enumerate(zip_longest(before or "", after or ""))
        shared = next((at for at, (was, now) in pairs if was != now), 0)
        if before and after and shared > _SHARED_CHARACTERS:
            before, after = (f"…{text[shared - _SHARED_CHARACTERS :]}" for text in (before, after))
        yield Change(field="spec", key=key.removeprefix("spec."), before=before, after=after)


def _changes(good: ArchivedPod, bad: ArchivedPod) -> Iterator[Change]:
    old, new = ({c.name: c for c in pod.containers if c.type != "ephemeral"} for pod in (good, bad))
    for name in {**old, **new}:
        if name not in old or name not in new:
            before, after = (each[name].image if name in each else None for each in (old, new))
            yield Change(field="container", container=name, before=before, after=after)
            continue
        was, now = old[name], new[name]
        if was.image != now.image:
            yield Change(field="image", container=name, before=was.image, after=now.image)
        before, after = _digest(good, name), _digest(bad, name)
        if before and after and before != after:
            yield Change(field="digest", container=name, before=before, after=after)
        for key, before, after in _differences(was.limits, now.limits):
            yield Change(field="limit", container=name, key=key, before=before, after=after)
        for key, before, after in _differences(was.requests, now.requests):
            yield Change(field="request", container=name, key=key, before=before, after=after)
    for key, before, after in _differences(_chosen_labels(good), _chosen_labels(bad)):
        yield Change(field="label", key=key, before=before, after=after)


def counterpart(earlier: list[ArchivedPod], pod: ArchivedPod) -> ArchivedPod | None:
    """The earlier pod that is most nearly the same replica."""
    known = (each for each in earlier if each.first)
    return max(known, key=lambda x: (x.role == pod.role, x.index == pod.index), default=None)


def last_success(earlier: list[ArchivedPod], pod: ArchivedPod) -> LastSuccess | None:
    """List what differs between a failed pod and the same replica when it last succeeded."""
    if not ((good := counterpart(earlier, pod)) and pod.first):
        return None
    changes = list(_changes(good, pod))
    if good.spec and pod.spec:
        changes += _spec_changes(good.spec, pod.spec)
    if pod.node and pod.node not in {each.node for each in earlier}:
        changes.append(Change(field="node", before=good.node, after=pod.node))
    return LastSuccess(
        pod=good.name,
        uid=good.uid,
        workload=good.workload,
        ended=good.ended,
        changes=changes,
        compared_specs=bool(good.spec and pod.spec),
    )
