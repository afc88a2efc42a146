"""Collects what one thread logs, for a caller that has to show it or act on it."""

import contextlib
import logging
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def captured(logger: logging.Logger, level: int) -> Iterator[list[str]]:
    """Yield a list that gets this thread's messages to `logger` itself, from `level` up."""
    messages: list[str] = []
    thread = threading.get_ident()

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.thread == thread and record.name == logger.name:
                messages.append(record.getMessage())

    logger.addHandler(handler := Collector(level))
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
