"""Which pods of the cluster to archive."""

from dataclasses import dataclass

from afterpod.history.selector import Selector
from afterpod.runtime.settings import namespace_name, setting


@dataclass(frozen=True)
class ScopeSettings:
    namespace: tuple[str, ...] = setting(
        (), "Only this namespace; can be repeated.", "NAME", namespace_name, short="-n"
    )
    selector: Selector = setting(
        Selector(), "Only pods and Jobs with these labels.", "LABELS", Selector.parse, short="-l"
    )
    cluster: str | None = setting(None, "A name for the `cluster` field of records.", "NAME")
