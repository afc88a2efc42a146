"""Which cluster to watch, and how much of it."""

from dataclasses import dataclass
from pathlib import Path

from afterpod.history.selector import Selector
from afterpod.settings import duration, namespace_name, setting


@dataclass(frozen=True)
class ScopeSettings:
    namespace: tuple[str, ...] = setting(
        (), "Only this namespace; can be repeated.", "NAME", namespace_name, short="-n"
    )
    selector: Selector = setting(
        Selector(), "Only pods and Jobs with these labels.", "LABELS", Selector.parse, short="-l"
    )
    cluster: str | None = setting(None, "A name for the `cluster` field of records.", "NAME")


@dataclass(frozen=True)
class ClusterSettings:
    no_cluster: bool = setting(False, "Do not watch a cluster.")
    kubeconfig: Path | None = setting(
        None, "[default: $KUBECONFIG, ~/.kube/config, or the pod's service account]", "FILE", Path
    )
    context: str | None = setting(None, "The kubeconfig's context to use.", "NAME")
    node: str | None = setting(
        None, "Watch only this node's pods, and write only log, seal and gap records.", "NAME"
    )
    watch_timeout: float = setting(
        60.0,
        "Renew each watch this often, and give up one silent for longer. [default: 60s]",
        "TIME",
        duration,
    )
