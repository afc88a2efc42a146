"""`kubectl afterpod` runs this module in the pod by name, in every release, so it cannot move."""

import sys

from afterpod.cli import kubectl_arguments
from afterpod.cli.main import afterpod
from afterpod.cli.query_source import open_service
from afterpod.remote.exec_server import ExecServer

ExecServer(
    run_verb=lambda words: afterpod(words, prog_name="kubectl afterpod"),
    parse_verb=lambda words: kubectl_arguments.parse(words).values,
    open_service=open_service,
).serve(sys.argv[1])
