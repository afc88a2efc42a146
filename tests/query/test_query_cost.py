"""Queries read no more than their answer needs."""

import pytest

from afterpod.archive.write.batch import Batch
from afterpod.loglines import Line, Origin, encode_each
from afterpod.query import archives as archives_module
from afterpod.query import periods
from afterpod.query.archives import Access, Archives
from afterpod.query.growth import GrowthTracker
from afterpod.query.logs.spans import Spans
from afterpod.query.lookup import find
from afterpod.query.model import Scope, Target
from afterpod.query.service import QueryService
from afterpod.query.target_records import TargetRecords
from afterpod.records import Pod
from afterpod.runtime import times
from support.writing import TIME, opened


def pod_of_job(name, namespace="ml"):
    batch = Batch()
    own = {"namespace": namespace, "pod": name, "uid": f"uid-{name}", "workload": "job/train"}
    batch.add_records([Pod(time=TIME, created=TIME, phase="Running", message="", **own)])
    return batch


def test_a_repeated_lookup_decodes_only_what_is_new(tmp_path, monkeypatch):
    decoded, real = [], archives_module.decode_line
    monkeypatch.setattr(archives_module, "decode_line", lambda x: decoded.append(x) or real(x))
    target = Target("train", "job")
    with opened(tmp_path) as writer:
        archives = Archives(Scope(), Access((tmp_path,)), pytest.fail)
        growth, records = GrowthTracker(archives, "events"), TargetRecords(archives, target)

        def names_after(*batches):
            writer.commit(list(batches))
            decoded.clear()
            runs = find(archives, target, records, growth.advance()).runs
            return [pod.name for run in runs for pod in run.pods]

        names = [f"train-{number}" for number in range(30)]
        assert names_after(*map(pod_of_job, names)) == names
        assert len(decoded) == 30
        assert names_after(pod_of_job("late")) == [*names, "late"]
        assert len(decoded) == 1
        assert set(names_after(pod_of_job("other", "web"))) == {*names, "late", "other"}


def test_the_middle_of_a_log_with_no_status_is_not_read(tmp_path, monkeypatch):
    origin = Origin("ml", "long", "uid-long", container="main", restart=0)
    with opened(tmp_path) as writer:
        for block in range(20):
            batch, numbers = Batch(), range(block * 1500, (block + 1) * 1500)
            texts = [Line(times.shifted(TIME, n), f"step {n:0100d}") for n in numbers]
            batch.add_lines(encode_each(origin, texts))
            writer.commit([batch])
    read, real = set(), Spans.read
    monkeypatch.setattr(Spans, "read", lambda s, span: read.add(span.block) or real(s, span))
    service = QueryService([tmp_path], warn=pytest.fail)
    report = service.why(Target("long"), Scope())
    assert 0 < len(read) <= 5
    for path in tmp_path.glob(".afterpod/index/ml/*"):
        path.unlink()
    assert service.why(Target("long"), Scope()) == report


def test_ls_gives_the_same_rows_in_parts(recorded, monkeypatch):
    def rows():
        found = QueryService([recorded], warn=pytest.fail).ls(None, Scope(), diagnose=False)
        return sorted(map(repr, found))

    whole = rows()
    monkeypatch.setattr(periods, "NAMES_IN_A_PART", 20)
    assert rows() == whole != []
