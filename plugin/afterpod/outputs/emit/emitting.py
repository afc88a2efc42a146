from afterpod.archive.committer import Committer
from afterpod.outputs.emit.options import EmitSettings
from afterpod.security import SecuritySettings


async def emit(settings: EmitSettings, security: SecuritySettings, committer: Committer) -> None:
    raise NotImplementedError
