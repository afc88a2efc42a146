from dataclasses import dataclass

from afterpod.settings import setting


@dataclass(frozen=True)
class ClearmlSettings:
    clearml: bool = setting(False, "Report failed pods to their ClearML tasks.")
