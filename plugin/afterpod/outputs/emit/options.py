"""Where to send records, and which."""

from dataclasses import dataclass

from afterpod.records import KINDS
from afterpod.runtime.errors import UsageError
from afterpod.runtime.settings import Address, setting

STDOUT = "-"


def _destination(text: str) -> str:
    return text if text == STDOUT else str(Address.parse(text))


def _kinds(text: str) -> frozenset[str]:
    kinds = frozenset(name.strip() for name in text.split(","))
    if unknown := kinds - {"all", *KINDS}:
        raise ValueError(f"{min(unknown)!r} is not a kind: give all, or some of {','.join(KINDS)}")
    return frozenset(KINDS) if "all" in kinds else kinds


@dataclass(frozen=True)
class EmitSettings:
    emit_to: str | None = setting(
        None,
        "Send records to Fluent or another afterpod; - prints them as JSON lines.",
        "HOST:PORT|unix:PATH|-",
        _destination,
    )
    emit_kinds: frozenset[str] = setting(
        frozenset(KINDS) - {"log"},
        "The kinds to send, or `all`. [default: all but log]",
        "KIND,...",
        _kinds,
    )
    no_ack: bool = setting(False, "Send at best effort, to a receiver that does not acknowledge.")

    def __post_init__(self) -> None:
        if self.no_ack and self.emit_to in (None, STDOUT):
            raise UsageError("--no-ack needs --emit-to with an address")
