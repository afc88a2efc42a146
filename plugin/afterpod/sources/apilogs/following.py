from afterpod.sources.apilogs.options import ApiLogSettings
from afterpod.sources.intake import Intake


async def follow_api_logs(settings: ApiLogSettings, intake: Intake) -> None:
    raise NotImplementedError
