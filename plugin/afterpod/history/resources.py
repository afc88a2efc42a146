"""The requests and limits in force, which an in-place resize can change."""

from collections.abc import Mapping
from typing import NamedTuple

from afterpod.history.objects import PodObject, ResourceRequirements
from afterpod.records import Container, Pod
from afterpod.runtime.settings import size

Amounts = dict[str, str] | None
_Holder = Container | Pod


class MemoryLimit(NamedTuple):
    """The limits that a container can have run into."""

    own: str | None = None
    of_pod: str | None = None  # from `spec.resources`, unless its own must have come first


def quantity_value(quantity: str) -> float | str:
    """A quantity's value, since kubelet can spell it differently from the spec."""
    try:
        return float(quantity[:-1]) / 1000 if quantity.endswith("m") else _whole(quantity)
    except ValueError:
        return quantity


def _whole(quantity: str) -> float:
    return size(quantity) if quantity[-1:].isalpha() else float(quantity)


def _amounts(asked: Mapping[str, object] | None, actual: Mapping[str, object] | None) -> Amounts:
    amounts = {name: str(amount) for name, amount in (asked or {}).items()}
    for name, amount in (actual or {}).items():
        if name in amounts and quantity_value(str(amount)) != quantity_value(amounts[name]):
            amounts[name] = str(amount)
    return amounts or None


def add_resources(
    record: _Holder, asked: ResourceRequirements | None, actual: ResourceRequirements | None
) -> None:
    """Adds those in force. The spec has what was asked for, and the status what kubelet applied."""
    if asked:
        actual = actual or asked
        record.requests = _amounts(asked.requests, actual.requests)
        record.limits = _amounts(asked.limits, actual.limits)


def keep_only_resized(state: Pod, pod: PodObject, first: Pod, previous: Pod) -> None:
    """Leaves resources in a later state only where they differ from those of the first."""
    status = pod.status
    is_pending = status.resize or any(
        status.condition(name, "True") for name in ("PodResizePending", "PodResizeInProgress")
    )
    reported = {each.name for each in status.all_containers if each.resources}
    originals, latest = ({c.name: c for c in each.containers} for each in (first, previous))
    parts: list[tuple[_Holder, _Holder | None, _Holder | None, bool]] = [
        (c, originals.get(c.name), latest.get(c.name), c.name in reported) for c in state.containers
    ]
    parts.append((state, first, previous, status.resources is not None))
    for now, original, before, is_reported in parts:
        if is_pending and before and not is_reported:
            now.requests, now.limits = before.requests, before.limits
        if original and (now.requests, now.limits) == (original.requests, original.limits):
            now.requests = now.limits = None


def memory_limit(container: Container, others: list[Container], pod_limits: Amounts) -> MemoryLimit:
    """The limits that an OOM kill of this container can be due to."""
    own, of_pod = (container.limits or {}).get("memory"), (pod_limits or {}).get("memory")
    if own and of_pod:
        limits = ((c.limits or {}).get("memory", of_pod) for c in (container, *others))
        sizes = map(quantity_value, limits)
        total, allowed = sum(s for s in sizes if not isinstance(s, str)), quantity_value(of_pod)
        if isinstance(allowed, str) or total <= allowed:
            return MemoryLimit(own)
    return MemoryLimit(own, of_pod)
