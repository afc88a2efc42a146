"""One run's reader against scripted responses, for faults that a cluster cannot give on cue.

When its connection to kubelet breaks, the API server ends the response as if it were whole.
"""

import asyncio
import json
import random
from contextlib import AsyncExitStack, contextmanager
from types import SimpleNamespace

import msgspec
import pytest

from afterpod.history.pod_history import History, Policy
from afterpod.loglines import NO_REDACTION, Origin
from afterpod.runtime import times
from afterpod.sources.apilogs import run_reader
from afterpod.sources.apilogs.log_stream import StreamSlots
from afterpod.sources.apilogs.run_progress import RunProgress
from afterpod.sources.ledger import Ledger
from afterpod.transport.kube_api import ApiError

UNREACHABLE, DENIED = ApiError(500, "error dialing backend"), ApiError(404, "no such pod")


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(run_reader, "STATUS_LAG_SECONDS", 0)
    monkeypatch.setattr(random, "uniform", lambda *_: 0.002)  # the jitter, a factor of each delay


def read(*responses, is_running=False, lasts=60, is_replaced=False):
    """A response is an error, or its lines as letters. The last one is given from then on.

    A run that `is_running` ends after the first, at `lasts` s. Returns the lines and the rest.
    """
    started, script, batches = times.now(), list(responses), []
    run = RunProgress(Origin("ml", "train", "uid", container="main", restart=0), "id", started)
    run.may_restart, run.is_replaced = False, is_replaced

    def end():
        run.has_ended, run.finished = True, times.shifted(started, lasts * is_running)

    @contextmanager
    def stream(*_):
        response = script.pop(0) if script[1:] else script[0]
        if isinstance(response, ApiError):
            raise response
        yield (f"{times.shifted(started, ord(x) / 1000)} {x}\n".encode() for x in response)
        end()

    if not is_running:
        end()
    api = SimpleNamespace(stream=stream, get=lambda *_: b"{}")
    intake = SimpleNamespace(
        tracker=SimpleNamespace(api=api, history=History(Policy())),
        committer=SimpleNamespace(
            room=lambda **_: asyncio.sleep(0),
            submit=batches.append,
            writer=SimpleNamespace(positions=lambda _: {}),
        ),
        node=None,
        redact=NO_REDACTION,
    )
    reader = run_reader.RunReader(run, intake, Ledger(intake, "", "the API"), StreamSlots(10, 10))
    asyncio.run(asyncio.wait_for(reader.read(), 60))
    data = b"".join(part.data for batch in batches for part in batch.encoded)
    records = [json.loads(line) for line in data.splitlines()]
    lines = "".join(r["message"] for r in records if r["kind"] == "log")
    return lines, [r.get("reason", r["kind"]) for r in records if r["kind"] != "log"]


@pytest.mark.parametrize("cut", ["", "a"])
def test_a_last_response_that_was_cut_short_is_not_taken_for_the_end(cut):
    assert read(cut, UNREACHABLE, "abc") == ("abc", ["seal"])


def test_no_seal_rests_on_a_response_after_which_kubelet_was_out_of_reach():
    assert read("a", UNREACHABLE, DENIED) == ("a", ["log-gone"])


@pytest.mark.parametrize("is_running", [False, True])
def test_one_response_is_no_proof_even_if_the_pod_is_deleted_at_once(is_running):
    assert read("ab", DENIED, is_running=is_running, lasts=0) == ("ab", ["unproven"])
    assert read("ab", "ab", DENIED, is_running=is_running, lasts=0) == ("ab", ["seal"])


@pytest.mark.parametrize(
    ("lines", "previous", "wanted"),
    [
        ("xy", "xy", "seal"),
        ("xy", "ab", "unproven"),
        ("xy", "", "unproven"),
        ("xy", DENIED, "seal"),
        ("юя", DENIED, "unproven"),  # these are printed over a second after the run's end
    ],
)
def test_lines_that_may_be_the_next_runs_are_checked(lines, previous, wanted):
    assert read(lines, lines, previous, is_replaced=True) == (lines, [wanted])


def test_a_run_that_the_first_release_began_gets_no_checksum():
    saved = {"origin": {"namespace": "ml"}, "container_id": "id", "records": 2}
    assert msgspec.convert(saved, RunProgress).checksum is None


def test_one_empty_response_is_no_rotation():
    assert read("ab", "", "abc", is_running=True) == ("abc", ["seal"])


def test_nothing_comes_twice_after_what_only_looked_like_a_rotation():
    lines, rest = read("ab", "", "", "abc", is_running=True)
    assert (lines, rest) == ("abc", ["log-rotated", "unproven"])


def test_a_rotation_to_an_empty_file_has_one_gap():
    assert read("ab", "", is_running=True) == ("ab", ["log-rotated", "unproven"])


def test_a_kubelet_that_denies_the_log_while_it_restarts_is_asked_again():
    assert read("a", DENIED, "abc", is_running=True) == ("abc", ["seal"])


def test_each_node_has_its_own_limit_of_followed_logs():
    slots = StreamSlots(100, 2)

    async def follows(node, is_young=True):
        async with slots.take(node, True, is_young, False) as is_following:
            return is_following

    async def check():
        async with AsyncExitStack() as held:
            assert await held.enter_async_context(slots.take("a", True, True, False))
            assert not await follows("a", is_young=False)
            assert await held.enter_async_context(slots.take("a", True, True, False))
            assert (await follows("a"), await follows("b")) == (False, True)
        assert await follows("a")

    asyncio.run(check())
