"""`usage`, and the warnings about an archive that holds too little time."""

import json
import os
import re
import shutil
from types import SimpleNamespace

import pytest

from afterpod.remote import admin_verbs
from afterpod.runtime import times
from support.product import afterpod
from support.scenes import ask, compress
from support.sender import Receiver, pod_tag
from support.writing import TIME, backdate, disk_use, ending, lines, opened


def usage(root, *args):
    return json.loads(ask(root, "usage", "-o", "json", *args).stdout)


@pytest.mark.parametrize("form", ["plain", "compressed", "no index"])
def test_it_counts_bytes_and_lines_and_names_the_noisiest(tmp_path, form):
    with opened(tmp_path) as writer:
        writer.commit([lines("old", ["x"] * 7), ending("old")])
    backdate(tmp_path, times.shifted(times.now(), -5 * 86400)[:10])
    with opened(tmp_path) as writer:
        for pod in ("a", "b"):
            writer.commit([lines("ml", ["x" * 500] * 700, pod, workload="job/train")])
        writer.commit([lines("ml", ["x"] * 3, "bare")])
    if form == "compressed":
        compress(tmp_path)
    if form == "no index":
        shutil.rmtree(tmp_path / ".afterpod")
    found = usage(tmp_path)
    assert [
        (each["namespace"], each["lines"], each["lines_per_day"], each["oldest"])
        for each in found["namespaces"]
    ] == [("ml", 1403, 1403, TIME), ("old", 7, 0, TIME)]
    ml = found["namespaces"][0]
    assert ml["bytes"] == disk_use(tmp_path / "ml") + disk_use(tmp_path / ".afterpod/index/ml")
    assert 0 < ml["bytes_per_day"] < 20_000
    noisiest = [(each["workload"], each["lines"]) for each in found["workloads"]]
    assert noisiest == [("job/train", 1400), ("pod/bare", 3)]
    assert usage(tmp_path, "-n", "old")["lines"] == 7
    (budget,) = usage(tmp_path, "--max-size", ml["bytes_per_day"] * 10, "--max-age", "90d")[
        "writers"
    ]
    assert budget["holds_seconds"] == 8 * 86400
    assert "much less" in budget["warning"]
    assert re.search(r"ml +job/train +1,400", ask(tmp_path, "usage").stdout)


def test_logs_that_last_much_less_than_max_age_are_reported_even_after_a_restart(tmp_path):
    root = tmp_path / "archive"
    with opened(root, max_size=4 << 20) as writer:
        for _ in range(40):
            writer.commit([lines("noisy", [os.urandom(500).hex() for _ in range(200)])])
    for _ in range(2):
        with Receiver(root, "--max-size", "4Mi") as receiver:
            receiver.deliver(pod_tag(), ["lines are taken only after the first pass"])
            ratio = re.search(r"\nafterpod_retention_ratio (.+)", receiver.get("/metrics")[1])
            assert float(ratio[1]) < 0.01
    (budget,) = usage(root)["writers"]
    assert (budget["max_size"], budget["max_age_seconds"]) == (4 << 20, 90 * 86400)
    assert "the logs of noisy go back only" in budget["warning"]
    report = afterpod("doctor", "--archive", root, "--no-cluster", "--max-size", "4Mi", check=False)
    assert re.search(r"warn +disk +for lack of room, the logs of noisy", report.stdout)


def test_the_kubectl_plugin_prints_only_json_for_each_archive(capsys):
    archiver, reader = (
        SimpleNamespace(name=name, node=name, archive=f"/{name}", is_running=True) for name in "ab"
    )
    release = SimpleNamespace(
        archiver=archiver, logs_kept_on="nodes", readers_on=lambda _: [reader]
    )
    client = SimpleNamespace(release=release, run=lambda _, words: print(*words) or 0)
    assert admin_verbs.in_every_archive(client, "usage", ["-ojson"], {"output": "json"}) == 0
    assert capsys.readouterr().out == "usage --archive=/a -ojson\nusage --archive=/b -ojson\n"
