"""Files are kept from kubelet's cleanup: by links or descriptors, and by one process or two."""

import contextlib
import os
import shutil
import signal
import tempfile
import time
from pathlib import Path
from urllib.request import urlopen

import pytest

from support.node import numbered, verdicts
from support.product import AFTERPOD, Daemon, eventually, free_port

WAITING = "waiting for it to exit"


@pytest.fixture
def no_links(tmp_path):
    """Flags that put the links on another mount, where they cannot be made."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield ["--hold-dir", folder]


@pytest.fixture(params=["links", "descriptors"])
def holding(request):
    return request.getfixturevalue("no_links") if request.param == "descriptors" else []


def is_open_in(daemon, run):
    descriptors = Path(f"/proc/{daemon.process.pid}/fdinfo").iterdir()
    watched = f" ino:{run.path.stat().st_ino:x} "
    with contextlib.suppress(FileNotFoundError):
        return any(watched in each.read_text() for each in descriptors)
    return False


def test_a_second_process_holds_at_once_and_reads_when_the_first_has_gone(node, holding):
    port = free_port()
    old, new = node.daemon(*holding), node.daemon(*holding, "--metrics", f"127.0.0.1:{port}")
    with old:
        lasting, finished = node.start("lasting"), node.start("finished")
        lasting.print("by the old")
        lasting.wait_for(old, ["by the old"])
        lasting.rotate().close()
        lasting.print("rotated")
        finished.print("by the old alone")
        new.start(until=WAITING)
        try:
            assert urlopen(f"http://127.0.0.1:{port}/readyz").status == 200
            finished.remove()
            eventually(lambda: finished.verdicts(old), what="the old to seal")
            old.send_signal(signal.SIGSTOP)
            between = node.start("between")
            eventually(lambda: is_open_in(new, between), what="the new to hold it")
            between.print("seen only by the new")
            between.remove()
            lasting.print("by the new")
            old.kill()
            lasting.remove()
            eventually(lambda: len(verdicts(new, "ml")) >= 3, what="the new to seal")
            new.stop()
        finally:
            new.kill()
    assert verdicts(new, "ml") == ["seal"] * 3
    assert lasting.messages(new) == ["by the old", "rotated", "by the new"]
    assert finished.messages(new) == ["by the old alone"]
    assert between.messages(new) == ["seen only by the new"]


def test_a_waiting_process_does_not_repeat_a_run_that_the_first_has_forgotten(node, no_links):
    old, new = node.daemon(*no_links), node.daemon(*no_links)
    with old:
        run = node.start()
        run.print("once")
        new.start(until=WAITING)
        try:
            new.send_signal(signal.SIGSTOP)
            run.remove()
            eventually(lambda: run.verdicts(old), what="the seal")
            state = node.archive / ".afterpod" / "state" / "main" / "state.db-wal"
            eventually(lambda: b"node/forgotten" in state.read_bytes(), what="it to be forgotten")
            old.stop()
            new.send_signal(signal.SIGCONT)
            later = node.start("later")
            later.print("later")
            later.wait_for(new, ["later"])
            new.stop()
        finally:
            new.kill()
    assert (run.messages(new), run.verdicts(new)) == (["once"], ["seal"])


def test_without_links_it_says_so_once_and_owns_up_to_what_a_restart_loses(node, no_links):
    with node.daemon(*no_links) as daemon:
        lost, compressed = node.start("lost"), node.start("compressed")
        for run in (lost, compressed):
            run.print("before")
            run.wait_for(daemon, ["before"])
    assert daemon.log.count("only held open") == 1
    lost.print("after")
    lost.remove()
    for line in ("one", "two"):
        compressed.print(line)
        compressed.rotate().close()
    with daemon:
        compressed.wait_for(daemon, ["before", "one", "two"])
        compressed.remove()
        eventually(lambda: len(verdicts(daemon, "ml")) == 2, what="the verdicts")
    assert (lost.verdicts(daemon), compressed.verdicts(daemon)) == (["file-lost"], ["seal"])


def test_going_over_the_budget_drops_the_largest_run_and_leaves_a_gap(node):
    blocker = Daemon(node.archive, "--no-cluster", "--listen", f"unix:{node.archive}.sock")
    daemon = node.daemon("--max-held", "300Ki")
    with blocker:
        daemon.start(until=WAITING)
        try:
            large, small = node.start("large"), node.start("small")
            for run, count in ((large, 4000), (small, 10)):
                run.wait_until_held()
                run.print(*numbered(count, width=100))
                run.remove()
            eventually(lambda: len(node.held()) == 1, what="the large one to be let go")
            blocker.stop()
            eventually(lambda: len(verdicts(daemon, "ml")) == 2, what="the verdicts")
            daemon.stop()
        finally:
            daemon.kill()
    assert (large.verdicts(daemon), small.verdicts(daemon)) == (["hold-budget"], ["seal"])
    assert small.messages(daemon) == numbered(10, width=100)


def test_the_budget_also_holds_while_the_archive_takes_no_lines(node):
    with node.daemon("--max-held", "300Ki", "--min-free", "1000T") as stalled:
        eventually(lambda: "--min-free" in stalled.log, what="the archive to refuse lines")
        run = node.start()
        run.wait_until_held()
        run.print(*numbered(4000, width=100))
        run.remove()
        eventually(lambda: not node.held(), what="it to be let go")
    with node.daemon() as daemon:
        assert eventually(lambda: run.verdicts(daemon), what="the gap") == ["hold-budget"]


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("setpriv"), reason="needs root, setpriv")
def test_files_of_another_user_are_sealed_when_seen_to_close(node):
    """Without capabilities the kernel refuses a lease on them."""
    run, unseen = node.start(), node.start("unseen")
    for each in (run, unseen):
        each.print("first")
        os.chown(each.path, 65534, 65534)
    unseen.exit()
    # A file that has been idle for a while counts as closed, so set both ages.
    os.utime(unseen.path, (0, 0))
    os.utime(run.path, (0, time.time() + 3600))
    with node.daemon(command=["setpriv", "--bounding-set=-all", *AFTERPOD]) as daemon:
        run.wait_for(daemon, ["first"])
        run.path.unlink()
        unseen.remove()
        assert eventually(lambda: unseen.verdicts(daemon), what="the gap") == ["unproven"]
        run.print("last")
        run.exit()
        assert eventually(lambda: run.verdicts(daemon), what="the seal") == ["seal"]
    assert run.messages(daemon) == ["first", "last"]


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("setpriv"), reason="needs root, setpriv")
def test_a_holding_folder_that_another_user_made_does_not_stop_it(node):
    node.hold.mkdir(0o700)
    os.chown(node.hold, 65534, 65534)
    with node.daemon(command=["setpriv", "--bounding-set=-all", *AFTERPOD]) as daemon:
        run = node.start()
        run.print("held open")
        run.wait_for(daemon, ["held open"])
        run.remove()
        assert eventually(lambda: run.verdicts(daemon), what="the seal") == ["seal"]
        assert daemon.log.count("cannot link") == 1


@pytest.mark.parametrize("flag", ["--shared-key-file", "--emit-tls-ca"])
def test_a_successor_that_could_not_send_fails_before_it_says_that_it_holds(node, tmp_path, flag):
    """Once it is ready, a DaemonSet stops the working reader, and so on through every node."""
    new = node.daemon("--emit-to", f"127.0.0.1:{free_port()}", flag, tmp_path / "missing")
    with node.daemon():
        new.start(until="afterpod: ")
        try:
            assert "holding the log files" not in new.log
            assert new.process.wait(30) == 1
        finally:
            new.kill()
    assert f"cannot read {tmp_path / 'missing'}" in new.log
