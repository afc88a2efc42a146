"""Sentences are made from verdicts, and nothing reads them back."""

import json
from typing import get_args

import pytest
from msgspec.structs import replace

from afterpod import causes
from afterpod.history import messages
from afterpod.query.why import sentences, timeline
from afterpod.records import Pod, kind_of
from support.replay import SCENARIOS
from support.scenes import START, ask

CASES = [line.split("\t")[:2] for line in (SCENARIOS / "causes.tsv").read_text().splitlines()[1:]]


def without_messages(value):
    if isinstance(value, dict):
        return {key: without_messages(each) for key, each in value.items() if key != "message"}
    return list(map(without_messages, value)) if isinstance(value, list) else value


def reword(monkeypatch):
    """Makes every verdict's sentence the same, and takes the quotations out of it."""
    for table in (causes.CAUSES, causes.SUBCAUSES):
        for name, wording in table.items():
            monkeypatch.setitem(table, name, wording._replace(phrase="is reworded"))
    monkeypatch.setattr(messages, "subject", lambda _: "something")
    monkeypatch.setattr(sentences, "quoted", lambda _: " is reworded")
    monkeypatch.setattr(timeline, "clause", lambda _: "something is reworded")


@pytest.mark.parametrize(("scenario", "target"), CASES)
def test_rewording_changes_no_verdict_advice_or_note(recorded, monkeypatch, scenario, target):
    def why():
        return json.loads(ask(recorded, "why", target, "-n", scenario, "-o", "json").stdout)

    before = why()
    reword(monkeypatch)
    after = why()
    assert "reworded" in after["message"] or not after["pods"]
    assert without_messages(after) == without_messages(before)


def test_rewording_changes_no_folding_of_the_timeline(scene, monkeypatch):
    def exits():
        lines = scene.ask("why", "job/train").stdout.splitlines()
        return [(line.split()[1], "more pod" in line) for line in lines if " Exited " in line]

    job = scene.job()
    for number, code in enumerate((1, 2, 2, 2, 3)):
        job.pod(f"train-{number}").start().exit(code, 10 + number)
    expected = [("pod/train-0", False), ("pod/train-1", True), ("pod/train-4", False)]
    assert exits() == expected
    reword(monkeypatch)
    assert exits() == expected


def test_each_cause_and_subcause_has_its_row():
    assert list(causes.CAUSES) == list(get_args(causes.Cause))
    assert list(causes.SUBCAUSES) == list(get_args(causes.Subcause))
    assert [cause for cause, row in causes.CAUSES.items() if not row.advice] == ["succeeded"]


def test_deletions_fold_by_their_user_whatever_the_stored_message_says(scene):
    job = scene.job()
    for number, user in enumerate(("ann", "ci-1s", "ci-1s", "ci-2s", "ci-1s")):
        pod = job.pod(f"train-{number}").start().delete(10 + number)
        message = f"wording {number}"
        scene.audit("delete", 200, message, 10 + number, pod=pod.name, uid=pod.uid, user=user)
    lines = scene.ask("why", "job/train").stdout.splitlines()
    shown = [(line.split()[1], "2 more pods" in line) for line in lines if " Audit " in line]
    assert shown == [("pod/train-0", False), ("pod/train-1", True), ("pod/train-3", False)]


def test_a_pod_record_is_identified_by_its_fields_and_not_its_message():
    pod = Pod(time=START, namespace="ml", uid="u", message="one wording", phase="Running")
    identity = kind_of(pod).identity
    assert identity(replace(pod, message="another wording")) == identity(pod)
    for change in ({"phase": "Failed"}, {"deleting": True}, {"gone": True}, {"node": "node-1"}):
        assert identity(replace(pod, **change)) != identity(pod)
