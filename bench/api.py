"""CPU time of a call through the Python API and through MCP, beside the same command.

    python bench/api.py ARCHIVE TARGET NAMESPACE

All run in this process, after one call that is not counted, so no start-up is included. MCP is
timed twice: the server's tool alone, and through the SDK's own client, connected in memory.
"""

import asyncio
import statistics
import sys
import time

import mcp
from click.testing import CliRunner

import afterpod
from afterpod.cli.main import afterpod as command_line
from afterpod.mcp_server import server_for

ROUNDS = 15


async def main(root, target, namespace):
    archive = afterpod.Archive(root)
    server = server_for(archive)

    async def command(verb, arguments):
        flags = [f"--{name}={value}" for name, value in arguments.items() if name != "target"]
        words = [verb, *[target] * ("target" in arguments), *flags, "--archive", root, "-o", "json"]
        assert CliRunner().invoke(command_line, words).exit_code == 0

    async def method(verb, arguments):
        answer = getattr(archive, verb)(**arguments)
        assert answer if verb == "why" else list(answer)

    async def tool(verb, arguments):
        assert not (await server.call_tool(verb, arguments)).is_error

    async def round_trip(verb, arguments):
        assert not (await client.call_tool(verb, arguments)).is_error

    one = {"target": target, "namespace": namespace}
    questions = {
        "why": one,
        "logs": one | {"tail": 100},
        "events": one,
        "ls": {"namespace": namespace, "state": "failed"},
        "report": {"limit": 20},
    }
    print("| Call | Command, ms | Python, ms | MCP, ms | With client |\n|---|--:|--:|--:|--:|")
    async with mcp.Client(server) as client:
        for verb, arguments in questions.items():
            seconds = {face: [] for face in (command, method, tool, round_trip)}
            for face in [*seconds] * (1 + ROUNDS):  # in turns, so a busy machine slows all
                began = time.process_time()
                await face(verb, arguments)
                seconds[face].append(time.process_time() - began)
            cells = (f"{1000 * statistics.median(each[1:]):.1f}" for each in seconds.values())
            print(f"| `{verb}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
