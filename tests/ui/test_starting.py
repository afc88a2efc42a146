"""Starting `afterpod ui`: its sources, its address and the browser."""

import sys

import pytest
from click.testing import CliRunner

from afterpod.cli.main import afterpod
from support.product import eventually
from support.scenes import Scene, ask
from support.serving import Reviews, served
from support.web_page import Ui, text_of


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["--listen=0.0.0.0:0"], 2, "only on loopback"),
        (["--context=prod"], 2, "only one of"),
        ([], 1, "there is no archive at"),
    ],
)
def test_bad_settings(tmp_path, flags, status, words):
    assert words in ask(tmp_path / "missing", "ui", *flags, status=status).stderr


def test_a_context_without_the_api_says_who_can_see_why(tmp_path):
    """kubectl is imitated. tests/deploy/ has the real one, and the API."""
    kubectl, refusal = tmp_path / "kubectl", "Error from server (NotFound): no such resource"
    kubectl.write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/asked\necho "{refusal}" >&2\nexit 1\n')
    kubectl.chmod(0o755)
    result = CliRunner().invoke(afterpod, ["ui", "--context=prod"], env={"PATH": str(tmp_path)})
    assert (result.exit_code, "afterpod doctor" in result.stderr) == (1, True)
    assert (tmp_path / "asked").read_text().startswith("--context=prod get --raw")


def test_an_empty_archive_then_a_damaged_one_and_a_pattern_that_never_ends(tmp_path):
    root, browser, opened = tmp_path / "archive", tmp_path / "browser", tmp_path / "opened"
    root.mkdir()
    browser.write_text(f'#!/bin/sh\necho "$1" > {opened}.new && mv {opened}.new {opened}\n')
    browser.chmod(0o755)
    impatient = (
        "from afterpod.server.ui import local_pages; local_pages.MAX_REGEX_CPU_SECONDS = 0.2;"
        "from afterpod.cli.main import main; main()"
    )
    command = [sys.executable, "-c", impatient]
    with Ui(tmp_path, "--archive", root, command=command, env={"BROWSER": str(browser)}) as ui:
        eventually(opened.exists)
        path = opened.read_text().strip().removeprefix(ui.origin)
        assert ui.token not in path
        assert "The archive is empty" in text_of(ui.get(path, {}))
        assert ui.get(path, {}).status == 401  # others can read a browser's command line

        with Scene(root) as scene:
            scene.pod().start().prints("a" * 60 + "!").exit(0)
        assert "No pod in the archive has failed" in text_of(ui.get("/"))
        endless = ui.get("/logs?target=train&q=(a%2B)%2B$&regex=1")
        assert (endless.status, "simpler pattern" in text_of(endless)) == (429, True)
        assert "simpler pattern" in text_of(ui.get("/search?since=all&q=(a%2B)%2B$&regex=1"))

        (root / "ml" / "2026-01-01.other.0001.events.jsonl").write_text("not JSON\n")
        assert "has lines that are not records" in text_of(ui.get("/pods"))
        (root / "ml" / "2026-01-01.other.0001.logs.jsonl.gz").write_text("not gzip")
        download = ui.get("/logs/download?target=train")
        assert "train.incomplete.log" in download.headers["Content-Disposition"]
        assert b"!\n\n[afterpod] This log may be incomplete." in download.data


def test_through_a_server_a_team_sees_only_its_own(tmp_path, ui):
    reviews = Reviews()
    reviews.rights["ann"] = {"data"}
    with (
        served(tmp_path, ui.scene.root, reviews=reviews) as server,
        Ui(tmp_path, "--server", server.url, env={"AFTERPOD_TOKEN": "token-of-ann"}) as ann,
    ):
        failures = ann.get("/")
        assert "the new input" in text_of(failures)
        assert not any(name in failures.data for name in (b"llm", b'"ml"', b'"web"'))
        assert "Over time" in text_of(ann.get("/why?target=job/etl"))
        assert b'class="line error"' in ann.get("/logs?target=job/etl").data
        for path in ("/?namespace=ml", "/logs/download?target=ingest&namespace=ml"):
            refused = ann.get(path)
            assert (refused.status, "pods/log" in text_of(refused)) == (403, True)
        assert "the new input" in text_of(ann.get("/logs?target=job/etl&follow=1"))
        assert "2 matching lines" in text_of(ann.get("/search?q=ValueError&since=all"))
