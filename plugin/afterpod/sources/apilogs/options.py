from dataclasses import dataclass

from afterpod.settings import setting


@dataclass(frozen=True)
class ApiLogSettings:
    api_logs: bool = setting(False, "Follow container logs through the API.")
