"""One user's queries cannot hold up the others', and a limit says what it is."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

from afterpod.server.worker_pool import STREAMS_PER_USER
from support.product import eventually

FOLLOW = "namespaces/ml/archivedpods/live/log?follow=true"
# It backtracks for ever on the staged line of sixty a's.
SLOW = "namespaces/ml/queries/logs/log?options=" + quote('{"grep":"(a+)+$"}')


def descendants(pid):
    found = set()
    with contextlib.suppress(OSError):  # it ended while we looked
        for path in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in path.read_text().split():
                found |= {child, *descendants(child)}
    return found


def test_a_slow_pattern_is_ended_while_others_get_answers(server, get):
    server.reviews.rights["greedy"] = {"ml"}
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(get, SLOW, "greedy")
        eventually(lambda: any(read["user"] == "greedy" for read in server.reads()))
        assert get("namespaces/ml/archivedpods/etl-x", "ann").code == 200
        assert not slow.done()
        assert "limit of 2 s of CPU time" in slow.result().body.splitlines()[-1]


def test_streams_are_limited_for_each_user_and_end_with_their_client(server, get):
    server.reviews.rights["follower"] = {"ml"}
    streams = [get(FOLLOW, "follower", stream=True) for _ in range(STREAMS_PER_USER)]
    assert [stream.readline() for stream in streams] == [b"first\n"] * STREAMS_PER_USER
    refusal = get(FOLLOW, "follower")
    assert (refusal.code, f"{STREAMS_PER_USER} of `logs -f`" in refusal.body["message"]) == (
        429,
        True,
    )
    assert get("namespaces/ml/archivedpods", "follower").code == 200
    busy = descendants(server.process.pid)
    for stream in streams:
        stream.close()
    eventually(lambda: len(busy - descendants(server.process.pid)) >= STREAMS_PER_USER)
    with contextlib.closing(get(FOLLOW, "follower", stream=True)) as again:
        assert again.status == 200
