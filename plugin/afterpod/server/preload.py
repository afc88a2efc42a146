"""Imported once by the process that forks the workers, so that they start warm and share memory."""

import gc
import importlib

from afterpod.diagnosis.engine import diagnose
from afterpod.diagnosis.window import LogLine

# What queries import late, and the program's main script, which each worker imports again.
_MODULES = (
    "server.answers",
    "server.workers",
    "query.waiter",
    "history.workloads",
    "diagnosis.culprit",
    "cli.main",  # which also sets how often garbage is collected
)
# Diagnosing it compiles the patterns that most logs need, which costs more than a whole query.
_SAMPLE = (
    "step 1 loss 0.5",
    "Traceback (most recent call last):",
    '  File "train.py", line 1, in <module>',
    "ValueError: the shard is empty",
    "ERROR worker 1 failed: connection closed by peer",
)

for _name in _MODULES:
    importlib.import_module(f"afterpod.{_name}")
diagnose([LogLine(text) for text in _SAMPLE], None, 1)
gc.freeze()  # or a worker's first collection would copy every page
