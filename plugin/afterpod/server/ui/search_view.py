"""The search of all the logs of a namespace or period, which sends its hits as it finds them."""

from collections.abc import Iterator
from contextlib import closing

from afterpod.query.model import LogBatch
from afterpod.query.service import QueryService
from afterpod.records import Log
from afterpod.render.why_html import render
from afterpod.server.ui.pod_lists import periods
from afterpod.server.ui.shown_lines import ShownLine, TextSearch, checksum
from afterpod.server.ui.urls import Parameters, RunLinks

HITS_PER_PAGE = 1000
# The next page begins at a time, so a page takes all hits of its last time, up to this many.
MAX_HITS = 5000


class SearchView:
    def __init__(self, service: QueryService, parameters: Parameters) -> None:
        self._service, self._search = service, TextSearch(parameters)
        self.period, self._scope = next(periods(parameters))
        self.count = 0
        self.next_time: str | None = None  # of the first hit that is not shown
        self.last_time = ""

    def hits(self) -> Iterator[str]:
        """Give HTML for each part of the archive, also an empty one. A bad request raises here."""
        return self._hits(self._service.logs(None, self._scope, self._search.options()).batches)

    def _hits(self, batches: Iterator[LogBatch]) -> Iterator[str]:
        with closing(batches):  # type: ignore[type-var]
            for batch in batches:
                lines = list(self._that_fit(batch))
                yield render("ui_hits.html", lines=lines) if lines else ""
                if self.next_time:
                    return

    def _that_fit(self, batch: LogBatch) -> Iterator[ShownLine]:
        for line in filter(None, batch.lines):
            if self.count >= (MAX_HITS if line.time == self.last_time else HITS_PER_PAGE):
                self.next_time = line.time
                return
            self.count, self.last_time = self.count + 1, line.time
            yield self._shown(line)

    def _shown(self, line: Log) -> ShownLine:
        links = RunLinks(line.uid or line.pod or "", line.namespace, line.cluster)
        href = links.log(time=line.time, line=checksum(line)) if line.pod else None
        source = filter(None, [line.cluster, line.namespace, line.pod or line.tag, line.container])
        return ShownLine(line, self._search.parts(line.message), href, "/".join(source))
