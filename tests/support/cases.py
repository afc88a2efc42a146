"""Runs a saved case in this process: imports its `input/`, and compares `why` with `expect.json`.

`expect.json` has `target` and `namespace`, `source` and `note` for people, and any of:

    cause           the cause, or the trouble of an unfinished target; a list allows several
    pods            how many pods the target has
    logs            every pod's `logs` status
    first_failure   how the name of the pod that failed first begins
    diagnosis_has   texts in `diagnosis.line`; no_diagnosis: true if there must be none
    verdict_has     texts in `message` or `notes`; verdict_lacks
    advice_has      texts in `next_step`; advice_lacks
    answer_has      texts in the plain output of `why`; answer_lacks
    logs_have       texts in the output of `logs`; logs_lack
    archive_lacks   texts that no file of the archive may hold, its state included
    timeline_order  reasons, in the order in which they must first come

Texts ignore case. In place of a text that must be there, a list means any one of them.
"""

import gzip
import json

from support.scenes import ask


def cases_in(folder):
    return sorted(path.parent for path in folder.glob("*/expect.json"))


def _listed(value):
    return value if isinstance(value, list) else [value]


def _assert_texts(text, has=(), lacks=()):
    for wanted in has:
        assert any(each.lower() in text.lower() for each in _listed(wanted)), (wanted, text)
    for unwanted in lacks:
        assert unwanted.lower() not in text.lower(), (unwanted, text[:2000])


def check_archive(archive, expected):
    """Asserts all that `expected` says about an archive, and returns the JSON answer of `why`."""
    want = expected.get
    for file in (path for path in archive.rglob("*") if path.is_file()):
        data = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        _assert_texts(data.decode(errors="replace"), lacks=want("archive_lacks", ()))
    target = expected["target"], "-n", expected["namespace"]
    why = json.loads(ask(archive, "why", *target, "-o", "json").stdout)
    pods, verdict = why["pods"], " ".join([why["message"], *why.get("notes", ())])
    if "cause" in expected:
        assert (why.get("cause") or why.get("trouble")) in _listed(want("cause")), verdict
    if "pods" in expected:
        assert len(pods) == want("pods")
    if "logs" in expected:
        assert {pod["logs"] for pod in pods} == {want("logs")}
    if "first_failure" in expected:
        first = {pod.get("uid"): pod["pod"] for pod in pods}.get(why.get("first_failure", ""), "")
        assert first.startswith(want("first_failure")), first
    diagnosis = why.get("diagnosis", {}).get("line", "")
    assert not (diagnosis and want("no_diagnosis")), diagnosis
    _assert_texts(diagnosis[:400], want("diagnosis_has", ()))
    if order := want("timeline_order"):
        seen = list(dict.fromkeys(e["reason"] for e in why["timeline"] if e["reason"] in order))
        assert len(seen) > 1
        assert seen == sorted(seen, key=order.index)
    _assert_texts(verdict, want("verdict_has", ()), want("verdict_lacks", ()))
    _assert_texts(why.get("next_step", ""), want("advice_has", ()), want("advice_lacks", ()))
    for verb, *keys in ("why", "answer_has", "answer_lacks"), ("logs", "logs_have", "logs_lack"):
        if any(map(want, keys)):
            _assert_texts(ask(archive, verb, *target).stdout, *(want(key, ()) for key in keys))
    return why


def check_case(case, tmp_path):
    """Imports a case's folder into a new archive and checks it. Returns the answer of `why`."""
    archive = tmp_path / "archive"
    ask(archive, "import", case / "input")
    return check_archive(archive, json.loads((case / "expect.json").read_bytes()))
