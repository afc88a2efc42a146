from afterpod.archive.committer import Committer
from afterpod.outputs.clearml.options import ClearmlSettings


async def report_to_clearml(settings: ClearmlSettings, committer: Committer) -> None:
    raise NotImplementedError
