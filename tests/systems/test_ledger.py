"""The bookkeeping that both log readers share, and the state that release 70b3225 left for it."""

import asyncio
import json
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from prometheus_client import REGISTRY

from afterpod.archive.write.batch import Batch
from afterpod.history.pod_history import History, Policy
from afterpod.loglines import Origin
from afterpod.sources.apilogs.api_source import ApiLogs, ApiLogSettings
from afterpod.sources.apilogs.run_progress import RunProgress
from afterpod.sources.container_filter import ContainerFilter, ContainerFilterSettings
from afterpod.sources.ledger import Flaw, Ledger
from afterpod.sources.node.container_run import SavedRun
from support.replay import observe, of_kind, watch_lines

ORIGIN = Origin("ml", "train", "uid", container="main", restart=0)


def intake_of(state=None, max_age=0, **committer):
    def positions(prefix):
        return {key: value for key, value in (state or {}).items() if key.startswith(prefix)}

    writer = SimpleNamespace(positions=positions, retention=SimpleNamespace(max_age=max_age))
    return SimpleNamespace(
        tracker=SimpleNamespace(history=History(Policy()), listeners=[], api=object()),
        committer=SimpleNamespace(writer=writer, **committer),
        scope=SimpleNamespace(cluster=None),
        node=None,
    )


def api_logs(intake):
    return ApiLogs(ApiLogSettings(), intake, ContainerFilter(ContainerFilterSettings()))


def drops(reason):
    return REGISTRY.get_sample_value("afterpod_drops_total", {"reason": reason}) or 0


def test_a_reader_announces_itself_again_before_retention_deletes_the_record():
    async def first_two():
        written = asyncio.Queue()
        intake = intake_of(max_age=0.02, submit_records=written.put_nowait)
        task = asyncio.create_task(api_logs(intake).run())
        gaps = await written.get() + await written.get()
        task.cancel()
        return gaps

    first, second = asyncio.run(asyncio.wait_for(first_two(), 60))
    assert (second.reason, second.to) == ("reader-started", first.to)
    assert second.time > first.time


@pytest.mark.parametrize(
    ("prefix", "folder", "two_runs", "four_runs"),
    [
        ("api-pod/", None, {"main": 1}, {"main": 3}),
        ("node/pod/", "ml_train_uid", ["ml_train_uid", {"main": 2}], ["ml_train_uid", {"main": 4}]),
    ],
)
def test_accounts_keep_their_released_format(prefix, folder, two_runs, four_runs):
    key, batch = f"{prefix}uid", Batch()
    ledger = Ledger(intake_of({key: msgspec.msgpack.encode(two_runs)}), prefix, "logs")
    assert list(ledger.account_for(ORIGIN, 2, batch, folder)) == []
    assert batch.positions == {}
    assert list(ledger.account_for(ORIGIN, 4, batch, folder)) == [2, 3]
    assert msgspec.msgpack.decode(batch.positions[key]) == four_runs
    ledger.close_account("uid", batch)
    assert batch.positions == {key: None}


def test_the_progress_of_a_run_keeps_its_released_field_names():
    closing = {"closed": 2.0, "witnessed": True, "size": 9, "reopened": 1.0, "in_vain": True}
    file = {"inode": 1, "mark": "m", "follows": "first", "closing": closing, "read_size": 9}
    flags = "compressed is_rotated is_last was_dropped is_entered is_read"
    file |= dict.fromkeys(flags.split(), True)
    progress = {"offset": 9, "header": b"h", "pieces": {b"stdout": [b"t", b"x"]}, "lines": 1}
    progress |= dict.fromkeys(["last_time", "uid", "finished", "settled_uid"], "x")
    progress |= {"has_gap": True, "is_skipped": True, "is_settled": True, "late_lines": "missed"}
    api = {"origin": msgspec.to_builtins(ORIGIN), "first": ["t", 1, 2], "last": ["t", 3, 4]}
    api |= dict.fromkeys(["container_id", "started", "finished", "first_asked"], "x")
    api |= {"may_restart": False, "records": 1, "file_bytes": 2, "early_bytes": 3}
    flags = "has_ended is_replaced is_gone failed_to_start was_rotated has_lost_last"
    api |= dict.fromkeys(flags.split(), True)
    progress["checksum"] = api["checksum"] = 7
    for kind, saved in (SavedRun, [progress, [file]]), (RunProgress, api):
        encoded = msgspec.msgpack.encode(saved)
        again = msgspec.msgpack.encode(msgspec.msgpack.decode(encoded, type=kind))
        assert msgspec.msgpack.decode(again) == msgspec.msgpack.decode(encoded)


def test_each_run_that_the_api_no_longer_serves_is_a_gap_and_a_drop():
    [line] = of_kind(watch_lines("success"), "Pod")[-2:-1]
    uid, [status] = line["object"]["metadata"]["uid"], line["object"]["status"]["containerStatuses"]
    status["restartCount"], name = 3, status["name"]

    async def first_batch():
        batches = asyncio.Queue()
        intake = intake_of(
            {f"api-pod/{uid}": msgspec.msgpack.encode({name: 0})},
            submit=lambda batch, **_: batches.put_nowait(batch),
            submit_records=lambda _: None,
            room=lambda **_: asyncio.Event().wait(),
        )
        observe(intake.tracker.history, line)
        task = asyncio.create_task(api_logs(intake).run())
        batch = await batches.get()
        task.cancel()
        return batch

    before = drops("log-gone")
    batch = asyncio.run(asyncio.wait_for(first_batch(), 60))
    gaps = [json.loads(each.data) for each in batch.encoded]
    assert [(gap["restart"], gap["reason"]) for gap in gaps] == [(1, "log-gone"), (2, "log-gone")]
    assert drops("log-gone") == before + 2
    assert set(batch.positions) == {f"api-pod/{uid}", f"api-run/{uid}/{name}/3"}


@pytest.mark.parametrize(("reason", "count"), [("run-missed", 1), ("unproven", 0), ("excluded", 0)])
def test_only_a_loss_counts_as_a_drop(reason, count):
    before = drops(reason)
    Ledger(intake_of(), "", "logs").gap(ORIGIN, Flaw(reason, "why"))
    assert drops(reason) == before + count


def test_pods_are_chosen_where_there_is_no_proc_as_on_macos(monkeypatch, tmp_path):
    def without_proc(call):
        return lambda path, *args, **options: call(
            tmp_path / "absent" if str(path).startswith("/proc/") else path, *args, **options
        )

    for name in ("exists", "open"):
        monkeypatch.setattr(Path, name, without_proc(getattr(Path, name)))
    chosen = ContainerFilter(ContainerFilterSettings(exclude_pods=("ml/web",)))
    assert chosen.wants(Origin("ml", "train", "a-uid"))
    assert not chosen.wants(Origin("ml", "web", "another"))
