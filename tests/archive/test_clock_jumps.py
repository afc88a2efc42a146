"""Expiry under a wall clock that is wrong, or is set right again."""

import contextlib
import os
import time
from types import SimpleNamespace

import pytest

from afterpod.archive.maintain import retention
from afterpod.archive.write import clock
from support.product import AFTERPOD, eventually, records
from support.sender import Receiver, pod_tag
from support.writing import lines, opened

DAY = 86400


class Machine:
    def __init__(self, root, patch):
        self.root, self.wall, self.elapsed, self.gaps = root, time.time(), 0, []
        self.running = contextlib.ExitStack()
        both = SimpleNamespace(time=lambda: self.wall, monotonic=lambda: self.elapsed)
        patch.setattr(clock, "time", both)
        patch.setattr(time, "time_ns", lambda: int(self.wall * 10**9))

    def start(self, jump=0):
        self.running.close()
        self.wall += jump * DAY
        self.writer = self.running.enter_context(opened(self.root, max_age=10 * DAY))
        return self.run()

    def write(self, namespace):
        self.writer.commit([lines(namespace, [namespace])])
        for path in self.root.glob(f"{namespace}/*"):
            os.utime(path, (self.wall, self.wall))

    def run(self, days=0, jump=0):
        """Let time pass, expire, and return the lines that are left."""
        self.wall += (days + jump) * DAY
        self.elapsed += days * DAY
        plan, gaps = retention.prepare(self.writer)
        retention.delete_files(self.writer, plan)
        self.gaps += [(gap.namespace, gap.reason) for gap in gaps]
        return {record["message"] for record in records(self.root)}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = Machine(tmp_path, monkeypatch)
    with machine.running:
        machine.start()
        machine.write("before")
        yield machine


@pytest.mark.parametrize("jump", [100, -100])
@pytest.mark.parametrize("at_start", [False, True])
def test_files_keep_their_true_age_while_the_clock_is_wrong_and_after(machine, jump, at_start):
    machine.run(days=4)
    assert (machine.start(jump) if at_start else machine.run(jump=jump)) == {"before"}
    machine.write("during")
    machine.run(days=0.5)
    assert machine.start() == {"before", "during"}
    assert machine.run(jump=-jump) == {"before", "during"}
    machine.run(days=3)
    machine.write("after")
    assert machine.run(days=2) == {"before", "during", "after"}
    assert machine.run(days=1) == {"during", "after"}
    assert machine.run(days=4) == {"after"}
    assert machine.run(days=4) == set()
    assert machine.gaps == []


def test_a_jump_under_a_running_writer_never_counts(machine):
    machine.run(jump=100)
    assert machine.run(days=9) == {"before"}
    assert machine.run(days=2) == set()


def test_a_long_stop_counts_after_a_day_and_leaves_a_gap(machine):
    assert machine.start(jump=100) == machine.run(days=0.9) == {"before"}
    assert machine.run(days=0.2) == set()
    assert machine.gaps == [("before", "clock-jump")]


def test_what_a_stop_ages_leaves_a_gap_however_late_it_expires(machine, caplog):
    machine.start(jump=5)
    assert machine.run(days=4.5) == {"before"}
    assert machine.run(days=1) == set()
    assert machine.gaps == [("before", "clock-jump")]
    assert "expired because" not in caplog.text


def test_a_restart_that_corrects_a_slow_clock_is_not_a_long_stop(machine):
    machine.start(jump=-100)
    machine.write("during")
    machine.start(jump=100)
    assert machine.run(days=5) == {"before", "during"}


def test_a_running_daemon_keeps_its_files_and_reports_the_jump(tmp_path):
    root, jumped = tmp_path / "archive", tmp_path / "jumped"
    program = (
        "import os, time; from afterpod.cli.main import main; real = time.time\n"
        f"time.time = lambda: real() + 100 * {DAY} * os.path.exists({str(jumped)!r}); main()"
    )
    command = [AFTERPOD[0], "-c", program]
    limits = "--namespace-limits", "{namespace: unused, max-age: 1s}"  # for frequent passes
    with Receiver(root, *limits, command=command) as receiver:
        receiver.deliver(pod_tag(), ["kept"])
        jumped.touch()
        eventually(lambda: "the clock has moved" in receiver.get("/healthz")[1])
        assert receiver.get("/healthz")[0] == 200
    assert receiver.messages() == ["kept"]
