"""The `diagnosis`, `outcome` and `stuck` records that `run` and `import` write."""

import asyncio
import json
import re
import threading
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest
from prometheus_client import REGISTRY

from afterpod import pipeline
from afterpod.archive.write.writer_settings import WriterSettings
from afterpod.history.workloads import WorkloadSettings
from afterpod.records import Stuck, decode_line
from afterpod.runtime import metrics, times
from afterpod.sources import outcome_recorder
from afterpod.sources.cluster.tracker import ScopeSettings
from afterpod.sources.table_upkeep import save_tables
from support import REPO
from support.notified import failed_job, run_live
from support.product import records
from support.scenes import Scene, ask, owner
from support.writing import backdate

RECORDINGS = REPO / "tests" / "recordings"


def run_import(archive, path):
    settings = WriterSettings(archive, "import"), ScopeSettings(), WorkloadSettings()
    asyncio.run(pipeline.import_files([path], *settings))


@pytest.mark.parametrize(
    ("case", "cause", "diagnoses"),
    [
        ("jobs/ddp-slow", "error", 3),
        ("cluster/failedcreate-quota", "never-created", 0),
        ("controllers/clearml-exception", "error", 1),  # its pod exits with 0
        ("controllers/clearml-succeeds-quoting-failure", "succeeded", 0),
        ("controllers/jobset-restart-then-success", "succeeded", 1),
        ("controllers/rayjob", "oom-killed", 0),
    ],
)
def test_import_writes_once_what_why_says_and_it_outlives_the_logs(
    tmp_path, case, cause, diagnoses
):
    run_import(tmp_path, RECORDINGS / case)
    run_import(tmp_path, RECORDINGS / case)
    [outcome] = records(tmp_path, kind="outcome")
    assert (outcome["cause"], len(records(tmp_path, kind="diagnosis"))) == (cause, diagnoses)

    def why():
        answer = json.loads(ask(tmp_path, "why", outcome["workload"], "-o", "json").stdout)
        return [answer.get(name) for name in ("first_failure", "diagnosis", "message")]

    expected = [outcome.get(name) for name in ("first_failure", "diagnosis", "message")]
    assert why() == expected
    for path in tmp_path.glob("*/*.logs.jsonl"):
        path.unlink()
    assert why() == expected


def test_an_outcome_and_its_metrics_say_whose_failure_it_was_and_what_it_cost(scene):
    def sample(name, **labels):
        return REGISTRY.get_sample_value(name, {"namespace": "ecc", "blame": "cluster", **labels})

    async def script(live):
        pod = scene.pod(namespace="ecc", requests={"nvidia.com/gpu": "8"}).start(1)
        pod.prints("RuntimeError: CUDA error: uncorrectable ECC error").exit(1, 11).seal(1)
        await live.until(lambda: sample("afterpod_lost_gpu_seconds_total") == 80)
        [outcome] = live.records("outcome", namespace="ecc")
        assert (outcome["blame"], outcome["retryable"]) == ("cluster", True)
        assert sample("afterpod_finished_workloads_total", cause="error", retryable="true") == 1

    run_live(scene, script)


def test_a_job_has_one_outcome_at_its_end_and_a_retry_that_works_is_a_success(scene):
    def finished():
        labels = {"namespace": "retry", "cause": "succeeded", "blame": "", "retryable": ""}
        return REGISTRY.get_sample_value("afterpod_finished_workloads_total", labels) or 0

    async def script(live):
        job = scene.job(namespace="retry")
        job.pod("first").start().prints("KeyError: 'lr'", at=9).exit(1).seal(1)
        [diagnosis] = await live.until(lambda: live.records("diagnosis"))
        assert (diagnosis["pod"], diagnosis["message"]) == ("first", "KeyError: 'lr'")
        assert not live.records("outcome")
        job.pod("second", at=20).start(21).exit(0, 30)
        job.report("Complete", 31)
        await live.until(lambda: finished() == before + 1)
        job.delete(40)
        await live.caught_up()
        [outcome] = live.records("outcome", namespace="retry")
        assert outcome["cause"] == "succeeded"
        assert outcome["pod_counts"] == {"error": 1, "succeeded": 1}
        assert (outcome["started"], outcome["ended"]) == (scene.time(0), scene.time(31))

    before = finished()
    run_live(scene, script)


def test_it_waits_for_the_last_lines_also_across_a_restart(scene):
    pod = scene.pod()

    async def before(live):
        pod.start().prints("ConnectionError: will retry").exit(1)
        await live.caught_up()

    async def after(live):
        await live.caught_up()
        assert not live.records("diagnosis")
        pod.prints(*(f"step {n}" for n in range(20)), at=3, step=0.2)
        pod.prints("MemoryError: no room for the batch", at=9).seal(22)
        await live.until(lambda: live.records("outcome", uid=pod.uid))

    run_live(scene, before, late_lines=600)
    run_live(scene, after, late_lines=600)
    run_live(scene, lambda live: live.caught_up())
    [diagnosis] = records(scene.root, kind="diagnosis")
    [outcome] = records(scene.root, kind="outcome", uid=pod.uid)
    assert outcome["diagnosis"]["line"] == diagnosis["message"]
    assert diagnosis["message"] == "MemoryError: no room for the batch"


def test_without_a_seal_the_wait_is_bounded_and_late_lines_get_a_last_look(scene):
    pod = scene.pod()

    async def before(live):
        pod.start().exit(1, message="see the log")
        await live.until(lambda: live.records("outcome"))
        assert not live.records("diagnosis")  # the log may be in another archive
        pod.prints("OSError: disk is gone", at=9)
        await live.push()

    run_live(scene, before, late_lines=0.1)
    run_live(scene, lambda live: live.until(lambda: live.records("diagnosis")), late_lines=0.1)
    first, correction = records(scene.root, kind="outcome")
    assert ("diagnosis" in first, "diagnosis" in correction) == (False, True)
    assert correction["corrects"] == first["cause"]


@pytest.mark.parametrize("commits", range(1, 4))
def test_a_crash_at_any_commit_neither_skips_nor_repeats(scene, monkeypatch, commits):
    commit, done = scene.writer.commit, []

    def crashing(batches):
        done.append(commit(batches))
        if len(done) == commits:
            raise SystemError
        return done[-1]

    async def script(live):
        failed_job(scene, tries=2)
        await live.until(lambda: False)

    monkeypatch.setattr(scene.writer, "commit", crashing)
    with pytest.raises(SystemError):
        run_live(scene, script)
    run_live(scene, lambda live: live.caught_up())
    assert len(records(scene.root, kind="diagnosis")) == 2
    assert len(records(scene.root, kind="outcome", workload="job/train")) == 1


def test_a_read_error_delays_an_outcome_and_shows_in_health(scene, monkeypatch):
    def unreadable(*_):
        raise OSError("Too many open files")

    async def script(live):
        with monkeypatch.context() as patch:
            patch.setattr(outcome_recorder, "conclude", unreadable)
            failed_job(scene)
            await live.until(lambda: "outcomes for ml" in metrics.problems)
        await live.until(lambda: live.records("outcome"))
        assert not metrics.problems

    monkeypatch.setattr(outcome_recorder, "RETRY_SECONDS", 0.02)
    run_live(scene, script)


def test_a_fault_with_one_record_or_workload_stops_no_other(scene, monkeypatch):
    conclude = outcome_recorder.conclude

    def undecodable(line):
        return [][0] if b'"pod":"pending"' in line else decode_line(line)

    def unencodable(roots, namespace, *rest):
        result = conclude(roots, namespace, *rest)
        odd = [msgspec.structs.replace(r, message="\ud800") for r in result.records]
        return result._replace(records=odd) if namespace == "odd" else result

    async def script(live):
        scene.pod("pending", namespace="odd", node=None).unschedulable(1)
        failed_job(scene, namespace="odd")
        await live.caught_up()
        await live.caught_up()

    monkeypatch.setattr(outcome_recorder, "conclude", unencodable)
    monkeypatch.setattr(outcome_recorder, "decode_line", undecodable)
    run_live(scene, script)
    assert [record["namespace"] for record in records(scene.root, kind="outcome")] == ["ml", "ml"]


def test_a_namespace_that_cannot_be_written_holds_up_no_other(scene):
    async def script(live):
        live.committer.is_blocked = lambda folder: folder == "bad"
        failed_job(scene, namespace="bad")
        await live.caught_up()
        await live.caught_up()

    run_live(scene, script)
    assert not records(scene.root, kind="outcome", namespace="bad")
    run_live(scene, lambda live: live.until(lambda: live.records("outcome", namespace="bad")))


def test_judging_reads_no_old_file_and_an_idle_writer_commits_nothing(scene, monkeypatch):
    root, opened = scene.root.with_name("old"), []
    with Scene(root) as old:
        failed_job(old, "old")
    backdate(root, "2026-01-01")
    save_tables(root, ["ml"])
    real_open = Path.open

    def noting(path, *args, **options):
        if path.suffix == ".jsonl" and threading.current_thread() is not threading.main_thread():
            opened.append(path)  # by the writer, and not by this test
        return real_open(path, *args, **options)

    monkeypatch.setattr(Path, "open", noting)

    async def script(live):
        failed_job(upgraded, "new")
        await live.until(lambda: live.records("outcome"))
        await live.caught_up()
        await live.committer.drained()
        written = live.committer.written_bytes
        await asyncio.sleep(0.3)
        assert live.committer.written_bytes == written

    with Scene(root, start=scene.start) as upgraded:
        run_live(upgraded, script)
    assert [r["workload"] for r in records(root, kind="outcome", cause="error")] == ["job/new"]
    assert opened
    assert [path for path in opened if "2026-01-01" in path.name] == []


def test_a_job_that_began_long_ago_is_judged_whole(scene):
    root = scene.root.with_name("long")
    with Scene(root) as old:
        job = old.job()
        job.pod("early").start().exit(137, reason="OOMKilled")
    backdate(root, "2026-01-01")
    with Scene(root, start=scene.start) as new:
        new.continue_from(old)
        job.scene = new

        async def script(live):
            job.pod("late").start().exit(2).seal(0)
            job.report("Failed", 20, "BackoffLimitExceeded")
            [outcome] = await live.until(lambda: live.records("outcome"))
            assert outcome["pod_counts"] == {"oom-killed": 1, "error": 1}

        run_live(new, script)


def test_logs_on_a_shared_volume_are_read_from_the_node_readers_archive(scene):
    nodes, pod = scene.root.with_name("nodes"), scene.pod().start().exit(1)
    with Scene(nodes, "node-1", start=scene.start) as pod.scene:
        pod.prints("OSError: no such bucket", at=9).seal(1)

    async def script(live):
        [outcome] = await live.until(lambda: live.records("outcome"))
        assert outcome["diagnosis"]["line"] == "OSError: no such bucket"

    run_live(scene, script, node_archive=(nodes,), late_lines=600)


def test_a_relayed_ending_is_left_to_the_afterpod_that_saw_it(scene):
    async def script(live):
        failed_job(scene)
        scene.settle()
        for part in scene.batch.encoded:
            part.data = part.data.replace(b"}\n", b',"via":["edge"]}\n')
        await live.caught_up()
        assert not live.records("diagnosis") + live.records("outcome", cause="error")

    run_live(scene, script)


def test_redaction_covers_what_only_the_joined_line_shows_and_purge_removes_it(scene):
    scene.writer.settings = replace(scene.writer.settings, redact=(re.compile("hunter2"),))

    async def script(live):
        job = scene.job()
        pod = job.pod("train-0").start().prints("ValueError: bad key hun", at=9, partial=True)
        pod.prints("ter2", at=9.1).exit(1).seal(2)
        job.report("Failed", 11)
        await live.until(lambda: live.records("outcome"))

    run_live(scene, script)
    [events] = scene.root.glob("ml/*.events.jsonl")
    assert "hunter2" not in events.read_text()
    assert records(scene.root, kind="diagnosis")[0]["message"] == "ValueError: bad key [redacted]"
    scene.ask("purge", "train-0", "-n", "ml")
    assert "bad key" not in events.read_text()


def test_a_purge_while_a_run_is_judged_is_not_undone(scene, monkeypatch):
    conclude, purged = outcome_recorder.conclude, []

    def conclude_then_purge(*args):
        result = conclude(*args)
        if result.records and not purged:
            purged.append(ask(scene.root, "purge", "job/train", "-n", "ml"))
        return result

    async def script(live):
        scene.pod("bystander")
        failed_job(scene)
        await live.until(lambda: purged)
        await live.caught_up()

    monkeypatch.setattr(outcome_recorder, "conclude", conclude_then_purge)
    run_live(scene, script)
    assert "bad shape" not in json.dumps(records(scene.root))


def test_what_stays_stuck_gets_one_record_and_what_recovers_none(scene):
    scene.start = times.shifted(times.now(), -600)

    async def script(live):
        job = scene.job("gang")
        pods = [job.pod(f"gang-{n}", node=None).unschedulable(1) for n in range(3)]
        scene.pod("late", node=None).unschedulable(1).schedule(5).start(6)
        refused = scene.job("refused")
        scene.event(refused.reference, "FailedCreate", "exceeded quota", 1, "Warning")
        server = scene.pod("api", owned_by=owner("StatefulSet", "api"), restart_policy="Always")
        for restart in range(3):
            server.start(restart * 20, restart).exit(1, restart * 20 + 5, is_final=False)
        server.prints("panic: no database", at=44, restart=2)
        await live.until(lambda: len(live.records("stuck")) == 3)
        pods[0].event("FailedScheduling", "still no node", 500, "Warning")
        await live.push()
        await asyncio.sleep(0.2)
        job.delete(590)
        for pod in pods:
            pod.delete(590)
        [outcome] = await live.until(lambda: live.records("outcome"))
        assert outcome["cancelled"]

    run_live(scene, script, stuck_after=0.05)
    stuck = {record["workload"]: record for record in records(scene.root, kind="stuck")}
    assert len(records(scene.root, kind="stuck")) == 3
    assert {name: (r["trouble"], r["stuck_pods"], r["since"]) for name, r in stuck.items()} == {
        "job/gang": ("unschedulable", 3, scene.time(0)),
        "job/refused": ("never-created", 0, scene.time(1)),
        "statefulset/api": ("error", 1, scene.time(5)),
    }
    assert stuck["statefulset/api"]["diagnosis"]["line"] == "panic: no database"


def test_an_unwatched_owner_gets_time_to_retry_and_a_service_has_no_outcome(scene):
    async def before(live):
        scene.pod("sweep-0", owned_by=sweep).start().exit(1).seal(0)
        scene.pod("api-0", owned_by=owner("StatefulSet", "api")).start().delete(5)
        await live.caught_up()
        scene.pod("sweep-1", at=20, owned_by=sweep).start(21).exit(0, 30)
        await live.caught_up()

    sweep = owner("Sweep", "sweep", "example.com/v1")
    run_live(scene, before, settle=600)
    run_live(scene, lambda live: live.caught_up(), settle=0)
    outcomes = [r for r in records(scene.root, kind="outcome") if "workload" in r]
    assert [(r["workload"], r["cause"]) for r in outcomes] == [("sweep/sweep", "succeeded")]


def test_lines_that_come_after_the_outcome_correct_it(scene, monkeypatch):
    monkeypatch.setattr(outcome_recorder, "SEAL_SECONDS", 0.01)

    async def script(live):
        job = scene.job()
        pod = job.pod("train-a").start().prints("ERROR could not upload metrics: HTTP 503", at=9)
        pod.exit(1)
        job.report("Failed", 11)
        [first] = await live.until(lambda: live.records("outcome"))
        assert "HTTP 503" in first["diagnosis"]["line"]
        pod.prints("Traceback (most recent call last):", "ValueError: bad shape", at=9.5)
        await live.caught_up()
        assert "ValueError: bad shape" in ask(scene.root, "why", "job/train").stdout.split("\n")[0]
        pod.seal(3)
        await live.until(lambda: len(live.records("outcome", uid=pod.uid)) == 2)

    run_live(scene, script, late_lines=0)
    _, correction = records(scene.root, kind="outcome", workload="job/train")
    assert correction["corrects"] == "error"
    assert correction["diagnosis"]["line"] == "ValueError: bad shape"
    assert [each.get("is_final") for each in records(scene.root, kind="diagnosis")] == [None, True]
    for path in scene.root.glob("*/*.logs.jsonl"):
        path.unlink()
    assert scene.why("job/train")["diagnosis"]["line"] == "ValueError: bad shape"


def test_a_seal_that_is_ahead_of_its_lines_makes_no_outcome_yet(scene):
    async def script(live):
        pod = scene.pod().start().prints("step 1").exit(1).seal(2)
        await live.until(lambda: live.records("end"))
        await live.caught_up()
        assert not live.records("outcome", uid=pod.uid)
        pod.prints("KeyError: 'lr'", at=9)
        [outcome] = await live.until(lambda: live.records("outcome", uid=pod.uid))
        assert outcome["diagnosis"]["line"] == "KeyError: 'lr'"

    run_live(scene, script, late_lines=600)


def test_a_stuck_record_from_a_clock_that_was_ahead_mutes_no_later_one(scene):
    scene.start = times.shifted(times.now(), -600)

    async def script(live):
        job = scene.job("gang")
        job.pod("gang-0", node=None).unschedulable(1).schedule(5).start(6)
        about = {"namespace": "ml", "workload": "job/gang", "workload_uid": job.uid, "message": ""}
        stuck = {"trouble": "unschedulable", "since": scene.time(1), "stuck_pods": 1}
        scene.add(Stuck(time=scene.time(86400), **about, **stuck))
        job.pod("gang-1", 100, node=None).unschedulable(101)
        await live.until(lambda: len(live.records("stuck")) == 2)

    run_live(scene, script, stuck_after=0.05)
