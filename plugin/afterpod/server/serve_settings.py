"""The settings of `serve`, `front` and `keys`. They are apart, so that --help loads no server."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from afterpod.runtime.errors import UsageError
from afterpod.runtime.settings import Address, duration, section, setting, size

MIN_QUERY_MEMORY = 64 << 20  # Python itself needs about half of it
TLS_DIR = Path("/etc/afterpod-tls")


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
class ListenerSettings:
    """What `serve` and `front` have in common."""

    listen: Address = setting(
        Address("127.0.0.1", 8443),
        "Where to listen. Beyond loopback it needs TLS. [default: 127.0.0.1:8443]",
        "HOST:PORT",
        Address.parse,
    )
    tls_cert: Path | None = setting(None, "Listen with TLS and this certificate.", "FILE", Path)
    tls_key: Path | None = setting(None, "The private key of --tls-cert.", "FILE", Path)
    logs_on_nodes: bool = setting(False, "The logs are not in this archive, but on the nodes.")
    installed_as: str | None = setting(
        None, "The chart's release, for `kubectl afterpod --release`.", "NAMESPACE/NAME"
    )
    page_url: str | None = setting(
        None, "Serve the shared page, which browsers reach at this URL.", "URL"
    )


@dataclass(frozen=True)
class ServeSettings(ListenerSettings):
    archive: tuple[Path, ...] = setting(
        (), "The archive's folder; repeat it to merge several. [default: archive]", "DIR", Path
    )
    front_ca: Path | None = setting(
        None, "Take identities from the chart's front, whose certificate has this CA.", "FILE", Path
    )
    kubeconfig: Path | None = setting(
        None,
        "The kubeconfig. [default: $KUBECONFIG, ~/.kube/config, or the pod's service account]",
        "FILE",
        Path,
    )
    context: str | None = setting(None, "The kubeconfig's context to use.", "NAME")
    cluster: str | None = setting(
        None, "This cluster's name in the records. Those of others are hidden.", "NAME"
    )
    all_clusters: bool = setting(
        False, "Show other clusters' records to whoever may read all of this cluster's logs."
    )
    inherit_namespace: tuple[str, ...] = setting(
        (),
        "Let this namespace read records from before it was created; can be repeated.",
        "GLOB",
    )
    session_time: float = setting(
        8 * 3600.0, "How long a sign-in to the shared page lasts. [default: 8h]", "TIME", duration
    )
    limits: LimitSettings = section(LimitSettings, "Limits")

    def __post_init__(self) -> None:
        if self.listen.path is not None:
            raise UsageError("serve listens on HOST:PORT, and not on a unix socket")
        if (self.tls_key or self.front_ca) and not self.tls_cert:
            raise UsageError(f"--{'tls-key' if self.tls_key else 'front-ca'} needs --tls-cert")
        if self.page_url and not re.fullmatch(r"https://[^/?#@]+(/[\w-]+)*/?", self.page_url):
            raise UsageError("--page-url needs an https URL, such as https://afterpod.example.com")
        if not (self.listen.is_local or self.tls_cert):
            raise UsageError(
                f"tokens would reach {self.listen} in the clear: give --tls-cert and --tls-key, "
                "or listen on 127.0.0.1"
            )


@dataclass(frozen=True)
class FrontSettings(ListenerSettings):
    tls_dir: Path = setting(TLS_DIR, "Has the files of `afterpod keys`.", "DIR", Path)
    archiver_port: int = setting(8443, "The port of the archiver's `serve`.", "N", int)
    page_listen: Address | None = setting(
        None, "Also listen here without TLS, for the Ingress.", "HOST:PORT", Address.parse
    )
    pod: str = setting("", "The name of this pod.", "NAME")
    api_service: dict[str, Any] | None = setting(
        None, "Keep this APIService registered while it works.", "JSON", json.loads
    )
    api_service_owner: str = setting("", "The ClusterRole with which it is deleted.", "NAME")


@dataclass(frozen=True)
class KeySettings:
    key_secret: str | None = setting(None, "The Secret with the shared key.", "NAME")
    key_dir: Path = setting(Path("/etc/afterpod-key"), "Where to write that key.", "DIR", Path)
    ca_secret: str | None = setting(None, "The Secret with the CA of the API.", "NAME")
    tls_dir: Path = setting(TLS_DIR, "Where to write a certificate from that CA.", "DIR", Path)
    host: tuple[str, ...] = setting((), "A name or address for it; can be repeated.", "HOST")
