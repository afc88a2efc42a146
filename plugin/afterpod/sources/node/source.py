from afterpod.archive.options import WriterSettings
from afterpod.sources.cluster.options import ScopeSettings
from afterpod.sources.intake import Intake
from afterpod.sources.node.options import NodeLogSettings


class NodeLogs:
    def __init__(
        self, settings: NodeLogSettings, writer: WriterSettings, scope: ScopeSettings
    ) -> None:
        raise NotImplementedError

    async def hold(self) -> None:
        """Runs from the very start, also while another process still has the archive."""
        raise NotImplementedError

    async def read(self, intake: Intake) -> None:
        raise NotImplementedError
