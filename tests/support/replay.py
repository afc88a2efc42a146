"""Recorded watch streams, and their replay through the pod history."""

import copy
import json
import math

from afterpod.history.pod_history import History, Policy
from support import RECORDINGS

SCENARIOS = RECORDINGS / "cluster"
CAUSES = {
    scenario: cause
    for scenario, _, cause in (
        line.split("\t") for line in (SCENARIOS / "causes.tsv").read_text().splitlines()[1:]
    )
    if (SCENARIOS / scenario / "pods.jsonl").exists()
}


def watch_lines(scenario, name="watch"):
    return [
        json.loads(line)
        for line in (SCENARIOS / scenario / f"{name}.jsonl").read_text().splitlines()
    ]


def edited(lines, replacements):
    text = json.dumps(lines)
    for old, new in replacements.items():
        assert old in text
        text = text.replace(old, new)
    return json.loads(text)


def of_kind(lines, kind):
    return [copy.deepcopy(line) for line in lines if line["object"]["kind"] == kind]


def observe(history, line, now=0):
    content = line["object"]
    seen = history.policy.workloads.convert(content["apiVersion"], content["kind"], content)
    return history.observe(seen, now, line["type"] == "DELETED")


def replay(lines, history=None):
    history = history or History(Policy())
    return [record for line in lines for record in observe(history, line)] + history.settle(
        math.inf
    )


def kinds(records, kind):
    return [record for record in records if record.kind == kind]
