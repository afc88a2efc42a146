"""A new record kind needs only its class and its row in records.py."""

import shutil

from support import REPO
from support.product import afterpod, eventually
from support.receiver import StrictReceiver
from support.sender import Receiver

NEW_CLASS = """
class Remark(Record, kw_only=True):
    KIND = "remark"
    quote: str
    noticed: str


"""
NEW_ROW = 'Kind(Remark, attrgetter("quote"), time_fields=("noticed",), quoting_fields=("quote",)), '


def test_a_made_up_kind_is_relayed_redacted_stored_verified_and_sent(tmp_path):
    source = shutil.copytree(REPO / "plugin" / "afterpod", tmp_path / "afterpod") / "records.py"
    text = source.read_text().replace("class Kind(", NEW_CLASS + "class Kind(")
    source.write_text(text.replace("Kind(Job,", NEW_ROW + "Kind(Job,"))
    env, archive = {"PYTHONPATH": str(tmp_path)}, tmp_path / "archive"
    remark = {"kind": "remark", "namespace": "ml", "pod": "train", "message": "made up"}
    own = {"quote": "a secret", "noticed": "2026-01-01T01:00:00+01:00", "origin": "ab:cd:0:9"}
    with (
        StrictReceiver() as fluent,
        Receiver(archive, "--emit-to", fluent.address, "--redact", "secret", env=env) as daemon,
    ):
        daemon.deliver("afterpod.remark.ml", [remark | own])
        [sent] = eventually(lambda: fluent.entries)
    [stored] = daemon.records("ml")
    assert stored.items() >= remark.items()
    assert (stored["quote"], stored["noticed"]) == (
        "a [redacted]",
        "2026-01-01T00:00:00.000000000Z",
    )
    assert sent.tag == "afterpod.remark.ml"
    assert sent.record.items() >= stored.items()
    [index] = archive.glob(".afterpod/index/ml/*.events.jsonl.idx")
    assert b"\ttrain\t" in index.read_bytes()
    assert afterpod("verify", "--archive", archive, env=env).stdout.startswith("ok: 1 record")
