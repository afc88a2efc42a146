from dataclasses import dataclass

from afterpod.settings import setting


@dataclass(frozen=True)
class EmitSettings:
    emit_to: str | None = setting(None, "Send records here.", "HOST:PORT|unix:PATH|-")
