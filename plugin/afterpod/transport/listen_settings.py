"""Where to listen for Fluent."""

from dataclasses import dataclass

from afterpod.runtime.settings import Address, duration, setting

DEFAULT_ADDRESS = Address("127.0.0.1", 24224)


@dataclass(frozen=True)
class ListenSettings:
    listen: tuple[Address, ...] = setting(
        (),
        f"Accept Forward connections here; can be repeated. [default: {DEFAULT_ADDRESS}]",
        "HOST:PORT|unix:PATH",
        Address.parse,
    )
    # Fluent Bit opens up to a connection for each file.
    max_connections: int = setting(4096, "Refuse connections past this many.", "N", int)
    idle_timeout: float = setting(
        600.0, "Close a connection that is silent this long. [default: 10m]", "TIME", duration
    )
