"""One user's queries cannot hold up the others', and a limit says what it is."""

import contextlib
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

import pytest
import urllib3

from afterpod.server.worker_pool import STREAMS_PER_USER
from afterpod.server.workers import SLOW_NICENESS
from support.product import eventually
from support.scenes import Scene
from support.serving import served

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


def priorities(pid):
    for each in descendants(pid):
        with contextlib.suppress(ProcessLookupError):
            yield os.getpriority(os.PRIO_PROCESS, int(each))


def test_a_slow_pattern_is_ended_while_others_get_answers(server, get):
    server.reviews.rights["greedy"] = {"ml"}
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(get, SLOW, "greedy")
        eventually(lambda: any(read["user"] == "greedy" for read in server.reads()))
        assert get("namespaces/ml/archivedpods/etl-x", "ann").code == 200
        assert not slow.done()
        eventually(lambda: SLOW_NICENESS in priorities(server.process.pid), 90)
        assert "limit of 2 s of CPU time" in slow.result().body.splitlines()[-1]


def test_a_slow_pattern_on_the_shared_page_also_drops_to_the_lowest_priority(server, get):
    eventually(lambda: SLOW_NICENESS not in priorities(server.process.pid))
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(get, "/logs?target=job/etl&regex=1&q=(a%2B)%2B$", "ann")
        eventually(lambda: SLOW_NICENESS in priorities(server.process.pid), 90)
        assert slow.result().code == 429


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


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits a process's memory")
def test_a_query_that_needs_too_much_memory_is_refused(tmp_path):
    with Scene(tmp_path / "archive") as scene:
        scene.pod("large").start().prints(*["x" * (1 << 20)] * 40)
        scene.pod("small", namespace="web").start().prints("fine")
    with served(tmp_path, scene.root, "--max-query-memory=64Mi") as server:
        url = (
            f"{server.url}/apis/archive.afterpod/v1/namespaces/%s/archivedpods/%s/log?tailLines=40"
        )
        options = {"headers": {"Authorization": "Bearer token-of-admin"}, "retries": False}
        refusal = urllib3.request("GET", url % ("ml", "large"), timeout=90, **options)
        assert (refusal.status, "64 MiB of memory" in refusal.json()["message"]) == (429, True)
        assert (
            urllib3.request("GET", url % ("web", "small"), timeout=90, **options).data == b"fine\n"
        )
