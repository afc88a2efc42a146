"""Lines from plain folders: each once and in order, whatever happens to the files."""

import os
import random
import signal
import sqlite3
import subprocess
import sys

import pytest

from support.node import cri_line, messages, numbered, verdicts
from support.product import AFTERPOD, afterpod, eventually, records


def verdicts_of(run, daemon):
    return eventually(lambda: run.verdicts(daemon), what="a seal or a gap")


def test_a_run_is_sealed_only_once_it_has_ended_and_has_no_writer(node):
    with node.daemon("--cluster", "lab") as daemon:
        run, witness = node.start(), node.start("witness")
        run.wait_until_held()
        run.print("one", "two")
        run.path.unlink()
        run.print("after the removal")
        witness.print("closed, but not removed")
        witness.exit()
        run.wait_for(daemon, ["one", "two", "after the removal"])
        witness.wait_for(daemon, ["closed, but not removed"])
        assert verdicts(daemon, "ml") == []
        run.exit()
        assert verdicts_of(run, daemon) == ["seal"]
        eventually(lambda: len(node.held()) == 1, what="its release")
    (seal,) = daemon.records(kind="seal")
    wanted = {"pod": "train", "container": "main", "restart": 0, "lines": 3, "cluster": "lab"}
    assert wanted.items() <= seal.items()
    assert [gap["reason"] for gap in daemon.records("_cluster")] == ["reader-started"]


def test_more_lines_wait_for_the_next_tick_but_first_lines_and_an_ending_do_not(node):
    daemon = node.daemon()
    hourly_ticks = (
        "import runpy, afterpod.sources.node.scheduler as scheduler;"
        "scheduler.TRICKLE_SECONDS = 3600; runpy.run_module('afterpod', run_name='__main__')"
    )
    daemon.argv[: len(AFTERPOD)] = [sys.executable, "-c", hourly_ticks]

    def start_pod(name):
        started = node.start(name)
        started.wait_until_held()
        started.print("first")
        started.wait_for(daemon, ["first"])
        return started

    with daemon:
        run, *others = start_pod("train"), start_pod("second"), start_pod("third")
        run.print("last")
        others.append(start_pod("fourth"))
        assert run.messages(daemon) == ["first"]
        run.remove()
        assert verdicts_of(run, daemon) == ["seal"]
        assert run.messages(daemon) == ["first", "last"]
        for other in others:
            other.exit()


@pytest.mark.parametrize("early", [["early"], []], ids=["with lines", "empty"])
@pytest.mark.parametrize("is_down", [False, True], ids=["watching", "down"])
def test_a_file_that_grows_after_its_seal_is_read_on_and_gets_a_gap(node, is_down, early):
    with node.daemon() as daemon:
        run = node.start()
        run.print(*early)
        run.wait_until_held()
        run.exit()
        following = node.start(uid=run.uid, restart=1)
        eventually(lambda: run.verdicts(daemon) == ["seal"] and run.path.stat().st_nlink == 1)
        if is_down:
            daemon.kill()
        run.reopen()
        run.print("late")
        if is_down:
            daemon.start()
        run.wait_for(daemon, [*early, "late"])
        run.print("later")
        run.remove()
        following.remove()
        run.wait_for(daemon, [*early, "late", "later"])
        eventually(lambda: not node.held(), what="the release")
    assert run.verdicts(daemon) == ["seal", "reappeared"]


def test_a_rotated_file_that_grows_after_the_next_was_begun_rules_out_a_seal(node):
    with node.daemon() as daemon:
        run = node.start()
        run.print("first")
        run.wait_until_held()
        run.rotate().close()
        run.print("second")
        run.wait_for(daemon, ["first", "second"])
        with next(run.path.parent.glob("0.log.*")).open("ab") as rotated:
            rotated.write(cri_line("late"))
        run.exit()
        node.start(uid=run.uid, restart=1).exit()
        assert eventually(lambda: run.verdicts(daemon)) == ["reappeared"]


def test_the_record_of_its_start_is_repeated_before_it_can_expire(node):
    with node.daemon("--max-age", "2s") as daemon:
        first = eventually(lambda: daemon.records("_cluster", reason="reader-started"))[0]
        eventually(lambda: any(r["time"] > first["time"] for r in daemon.records(to=first["to"])))


def test_kills_at_random_moments_through_rotations_lose_and_repeat_nothing(node):
    chance, lines = random.Random(6), []
    with node.daemon() as daemon:
        run = node.start()
        for lot in range(8):
            run.wait_until_held()
            lines += (new := numbered(4000, len(lines), width=100))
            run.print(*new)
            run.print("split ", mark="P")
            if lot % 3 == 1:
                eventually(lambda: chance.random() < 0.5)
                daemon.kill()
            run.rotate().close()
            run.print("across files")
            lines.append("split across files")
            if lot % 3 == 1:
                run.rotate().close()
                run.print("compressed while it was down")
                lines.append("compressed while it was down")
                daemon.start()
        run.wait_until_held()
        run.remove()
        assert verdicts_of(run, daemon) == ["seal"]
        eventually(lambda: not node.held(), what="its release")
    # A restart can outlast the wait for a line's next piece, which is then written by itself.
    found = daemon.records("ml", kind="log")
    text = "".join(line["message"] + "\n" * (not line.get("partial")) for line in found)
    assert text.splitlines() == lines
    assert daemon.records(kind="seal")[0]["lines"] == len(found)


def test_a_rotated_file_is_read_to_its_end_before_the_next(node):
    with node.daemon() as daemon:
        run, witness = node.start(), node.start("witness")
        run.print("first")
        run.wait_for(daemon, ["first"])
        old = run.rotate()
        run.print("third")
        witness.print("meanwhile")
        witness.wait_for(daemon, ["meanwhile"])
        old.write(cri_line("second"))
        old.close()
        run.wait_for(daemon, ["first", "second", "third"])


def test_files_removed_while_it_was_down_are_read_whole_but_never_sealed_on_trust(node):
    with node.daemon() as daemon:
        removed, rotated, outrun, looping = (node.start(pod) for pod in "abcd")
        for run in (removed, rotated, outrun, looping):
            run.print("before")
            run.wait_for(daemon, ["before"])
    removed.print("after")
    removed.remove()
    rotated.rotate().close()
    rotated.print("in a file that was never seen")
    rotated.remove()
    for lot in range(7):
        outrun.rotate().close()
        outrun.print(f"lot {lot}")
    looping.exit()
    third = node.start("d", uid=looping.uid, restart=2)
    with daemon:
        assert verdicts_of(removed, daemon) == ["unproven"]
        assert removed.messages(daemon) == ["before", "after"]
        assert verdicts_of(rotated, daemon) == ["unproven"]
        outrun.wait_for(daemon, ["before", *(f"lot {lot}" for lot in range(2, 7))])
        outrun.remove()
        third.remove()
        assert verdicts_of(third, daemon) == ["seal"]
        assert verdicts(daemon, "ml", pod="d", restart=1) == ["run-missed"]
        eventually(lambda: len(node.held()) == 0, what="their release")
    assert outrun.verdicts(daemon) == ["rotated-away"]


def test_pieces_are_joined_for_each_stream_and_none_is_kept_waiting(node):
    with node.daemon() as daemon:
        run = node.start()
        run.print(b"caf\xc3", mark="P")
        run.print("between", stream="stderr")
        run.print(b"\xa9 \xff")
        run.print(b"10%\r20% \xe2\x96", stream="stderr", mark="P")
        run.wait_for(daemon, ["between", "café \\xff", "10%\r20% "])
        run.print(b"\x88 30%", stream="stderr")
        run.print(*["x" * 16384] * 200, mark="P")
        run.print("")
        run.file.write(cri_line("y" * 400_000))
        run.print("dying", mark="P")
        run.remove()
        assert verdicts_of(run, daemon) == ["seal"]
    found = daemon.records("ml", kind="log")
    assert (found[2]["partial"], found[3]["message"]) == (True, "█ 30%")
    assert "".join(line["message"] for line in found[4:-2]) == "x" * 16384 * 200
    assert max(len(line["message"]) for line in found) <= 1 << 20
    assert found[-2]["message"] == "y" * 400_000
    assert (found[-1]["message"], found[-1]["partial"]) == ("dying", True)
    assert daemon.records(kind="seal")[0]["lines"] == len(found)


def test_damage_leaves_a_gap_and_keeps_what_can_be_read(node):
    damaged = node.start("damaged")
    damaged.print(*numbered(5000))
    for _ in range(2):
        damaged.rotate().close()
        damaged.print("later")
    (compressed,) = damaged.path.parent.glob("*.gz")
    os.truncate(compressed, compressed.stat().st_size // 2)
    with node.daemon() as daemon:
        torn, truncated, reopened = (node.start(pod) for pod in ("torn", "truncated", "reopened"))
        for run in (torn, truncated, reopened):
            run.print("whole")
            run.wait_for(daemon, ["whole"])
        torn.file.write(b"not from a runtime\n" + cri_line("cut short")[:-4])
        torn.remove()
        os.truncate(truncated.path, 0)
        truncated.print("longer than what was there")
        truncated.wait_for(daemon, ["whole", "longer than what was there"])
        truncated.remove()
        reopened.exit()
        reopened.reopen()
        reopened.remove()
        assert verdicts_of(torn, daemon) == ["torn-line"]
        assert verdicts_of(reopened, daemon) == ["unproven"]
        eventually(lambda: damaged.messages(daemon).count("later") == 2, what="the later files")
    assert torn.messages(daemon) == ["whole", "not from a runtime", "cut sh"]
    assert truncated.verdicts(daemon) == ["truncated"]
    assert damaged.verdicts(daemon) == ["unproven", "damaged-file"]
    assert damaged.messages(daemon)[:1000] == numbered(1000)


def test_a_name_and_an_inode_that_are_used_again_are_another_file(node):
    with node.daemon() as daemon:
        run = node.start()
        run.print("first life")
        run.wait_for(daemon, ["first life"])
        spare = node.pods.with_name("spare")
        os.link(run.path, spare)
        run.remove()
        assert verdicts_of(run, daemon) == ["seal"]
        eventually(lambda: not node.held(), what="its release")
    spare.write_bytes(cri_line("second life, and longer"))
    run.path.parent.mkdir(parents=True)
    spare.rename(run.path)
    with daemon:
        run.wait_for(daemon, ["first life", "second life, and longer"])
    assert run.verdicts(daemon) == ["seal", "reappeared"]


def test_only_regular_files_under_the_folder_are_read(node, tmp_path):
    outside = tmp_path / "outside" / "main"
    outside.mkdir(parents=True)
    (outside / "0.log").write_bytes(cri_line("not a pod's"))
    run = node.start()
    (node.pods / "ml_linked_1").symlink_to(outside.parent)
    (run.path.parent.parent / "linked").symlink_to(outside)
    (run.path.parent / "1.log").symlink_to(outside / "0.log")
    with node.daemon() as daemon:
        (node.pods / "ml_linked-later_2").symlink_to(outside.parent)
        os.mkfifo(run.path.parent / "2.log")
        (run.path.parent / "3.log").mkdir()
        (node.pods / "lost+found" / "main").mkdir(parents=True)
        (node.pods / "lost+found" / "main" / "0.log").write_bytes(cri_line("no pod's either"))
        run.print("a pod's")
        run.wait_for(daemon, ["a pod's"])
    assert messages(daemon, "*") == ["a pod's"]
    assert "1.log: not a regular file" in daemon.log


def test_a_flood_does_not_starve_a_quiet_container(node):
    flood, quiet = node.start("a-flood"), node.start("z-quiet")
    flood.file.write(cri_line("x" * 200) * 30_000)
    quiet.print("here")
    with node.daemon() as daemon:
        eventually(lambda: len(messages(daemon, "ml")) == 30_001, 60, "all lines")
    assert messages(daemon, "ml").index("here") < 2000


def test_nothing_is_missed_when_the_event_queue_overflows(node):
    with node.daemon() as daemon:
        before = node.start("before")
        before.wait_until_held()
        daemon.send_signal(signal.SIGSTOP)
        with open("/proc/sys/fs/inotify/max_queued_events") as limit:
            for _ in range(int(limit.read()) // 2 + 1):
                (node.pods / "noise").touch()
                (node.pods / "noise").unlink()
        during = node.start("during")
        during.print("found by the rescan")
        before.print("closed unseen")
        before.remove()
        daemon.send_signal(signal.SIGCONT)
        during.wait_for(daemon, ["found by the rescan"])
        assert verdicts_of(before, daemon) == ["unproven"]
    assert "overflowed" in daemon.log


def test_pods_are_chosen_by_namespace_and_name(node):
    names = ["ml/train/main", "ml/train/proxy", "ml/web/main", "lab/x/main", "other/train/main"]
    runs = []
    for name in names:
        namespace, pod, container = name.split("/")
        runs.append(node.start(pod, namespace, container))
        runs[-1].print(name)
    choice = ["--include-pods", "*/train", "--include-pods", "lab", "--exclude-pods", "*/*/proxy"]
    with node.daemon("-n", "ml", "-n", "lab", *choice) as daemon:
        eventually(lambda: len(messages(daemon, "*")) >= 2, what="the lines")
        assert len(node.held()) == 2
    assert messages(daemon, "*") == ["lab/x/main", "ml/train/main"]


@pytest.mark.parametrize("flags", [("--exclude-pods", "ml/train"), ("-n", "other")])
def test_a_running_pod_that_a_restart_leaves_out_is_let_go_with_a_gap(node, flags):
    with node.daemon() as daemon:
        run = node.start()
        run.print("wanted")
        run.wait_for(daemon, ["wanted"])
    run.print("unwanted")
    with node.daemon(*flags) as daemon:
        assert verdicts_of(run, daemon) == ["excluded"]
        eventually(lambda: not node.held(), what="its release")
    assert run.messages(daemon) == ["wanted"]


def test_it_does_not_read_its_own_output(node):
    own, other = node.start("afterpod"), node.start()
    daemon = node.daemon("--emit-to", "-", "--emit-kinds", "all")
    with subprocess.Popen(daemon.argv, env=daemon.env, stdout=own.file) as process:
        try:
            for line in ("first", "second"):
                other.print(line)
                eventually(lambda line=line: line in own.path.read_text(), 60, "the output")
        finally:
            process.terminate()
    assert messages(daemon, "ml") == ["first", "second"]
    assert own.verdicts(daemon) == ["excluded"]


def test_nothing_is_remembered_of_pods_that_have_gone(node):
    def descriptors():
        return len(os.listdir(f"/proc/{daemon.process.pid}/fd"))

    with node.daemon() as daemon:
        eventually(lambda: records(node.archive), what="the start")
        before = descriptors()
        runs = [node.start(f"pod-{number}") for number in range(200)]
        for run in runs:
            run.wait_until_held()
            run.print("hello")
        for run in runs:
            run.remove()
        eventually(lambda: verdicts(daemon, "ml") == ["seal"] * 200, what="the seals")
        eventually(lambda: descriptors() <= before, what="the files to be closed")
        # The sweep that goes with forgetting a run shows when that has happened.
        (folder,) = node.hold.iterdir()
        for run in runs:
            (folder / run.path.parts[-3]).mkdir()
            (folder / run.path.parts[-3] / "main.0.1.first").touch()
        eventually(lambda: not any(folder.iterdir()), what="them to be forgotten")
    with sqlite3.connect(node.archive / ".afterpod" / "state" / "main" / "state.db") as state:
        keys = state.execute("SELECT key FROM positions WHERE key LIKE 'node/%'").fetchall()
    assert keys == [("node/forgotten",)]


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--node-logs", "{pods}/missing"], 1, "missing: No such file or directory"),
        (["--node-logs", "{pods}", "--hold-dir", "{pods}/hold"], 2, "kubelet will delete it"),
        (["--node-logs", "{pods}", "--exclude-pods", "ml_train"], 2, "NAMESPACE[/POD"),
    ],
)
def test_a_bad_setting_is_explained(node, flags, status, message):
    flags = [flag.format(pods=node.pods) for flag in flags]
    done = afterpod("run", "--no-cluster", "--archive", node.archive, *flags, check=False)
    assert (done.returncode, message in done.stderr) == (status, True), done.stderr
