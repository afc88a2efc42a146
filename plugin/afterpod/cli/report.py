"""The answer to `why` as one HTML file."""

from afterpod.errors import UsageError
from afterpod.query.answer import Answer
from afterpod.query.archives import Archives
from afterpod.query.finding import Run
from afterpod.query.timeline import Entry


def as_html(archives: Archives, run: Run, answer: Answer, entries: list[Entry]) -> str:
    raise UsageError("-o html is not built yet")
