"""The settings of `afterpod serve`. They are apart, so that --help does not load the server."""

from dataclasses import dataclass
from pathlib import Path

from afterpod.runtime.errors import UsageError
from afterpod.runtime.settings import Address, duration, section, setting, size

MIN_QUERY_MEMORY = 64 << 20  # Python itself needs about half of it


def _at_least_two(text: str) -> int:
    if not text.isdecimal() or int(text) < 2:
        raise ValueError(f"{text!r} is not a whole number of 2 or more")
    return int(text)


@dataclass(frozen=True)
class LimitSettings:
    max_queries: int = setting(
        32, "Queries that run at once, each in a process.", "N", _at_least_two
    )
    max_query_cpu: float = setting(
        20.0,
        "End a query after this much CPU time without a further part of its answer. [default: 20s]",
        "TIME",
        duration,
    )
    max_query_memory: int = setting(
        512 << 20, "End a query that needs more memory. [default: 512Mi]", "SIZE", size
    )

    def __post_init__(self) -> None:
        if not self.max_query_cpu or self.max_query_memory < MIN_QUERY_MEMORY:
            raise UsageError("--max-query-cpu must be above 0, and --max-query-memory 64Mi or more")


@dataclass(frozen=True)
class ServeSettings:
    archive: tuple[Path, ...] = setting(
        (), "The archive's folder; repeat it to merge several. [default: archive]", "DIR", Path
    )
    listen: Address = setting(
        Address("127.0.0.1", 8443),
        "Where to listen. Beyond loopback it needs TLS. [default: 127.0.0.1:8443]",
        "HOST:PORT",
        Address.parse,
    )
    tls_cert: Path | None = setting(None, "Listen with TLS and this certificate.", "FILE", Path)
    tls_key: Path | None = setting(None, "The private key of --tls-cert.", "FILE", Path)
    kubeconfig: Path | None = setting(
        None,
        "The kubeconfig. [default: $KUBECONFIG, ~/.kube/config, or the pod's service account]",
        "FILE",
        Path,
    )
    context: str | None = setting(None, "The kubeconfig's context to use.", "NAME")
    cluster: str | None = setting(
        None, "This cluster's name in the records. Teams do not see those of others.", "NAME"
    )
    inherit_namespace: tuple[str, ...] = setting(
        (),
        "Let this namespace read records from before it was created; can be repeated.",
        "GLOB",
    )
    logs_on_nodes: bool = setting(False, "The logs are not in this archive, but on the nodes.")
    installed_as: str | None = setting(
        None, "The chart's release, for `kubectl afterpod --release`.", "NAMESPACE/NAME"
    )
    limits: LimitSettings = section(LimitSettings, "Limits")

    def __post_init__(self) -> None:
        if self.listen.path is not None:
            raise UsageError("serve listens on HOST:PORT, and not on a unix socket")
        if self.tls_key and not self.tls_cert:
            raise UsageError("--tls-key needs --tls-cert")
        if not (self.listen.is_local or self.tls_cert):
            raise UsageError(
                f"tokens would reach {self.listen} in the clear: give --tls-cert and --tls-key, "
                "or listen on 127.0.0.1"
            )
