"""Runs the recipes for grep and jq in docs/recipes.md as they stand."""

import re
import subprocess

import pytest

from support import REPO
from support.product import afterpod
from support.scenes import Scene, compress, program
from support.writing import lines

# test_other_tools.py runs the rest of the page.
PAGE = (REPO / "docs" / "recipes.md").read_text().partition("## DuckDB")[0]
RECIPES = dict(re.findall(r"^## (.+?)\n.*?```sh\n(.*?)```", PAGE, re.MULTILINE | re.DOTALL))
EXPECTED = {
    "A pod's whole story": r"(?s)\tpod\t.*\tlog\tloading dataset\n.*\tend\t.*32Mi.*\n\Z",
    "What a container printed": r'\Az\na "line" in pieces\nloading dataset\n\Z',
    "All lines of a workload": r"\A(\[train-\w+\] epoch 1\n.* RuntimeError: test\n){3}\Z",
    "Search the text": r"\A(train-\w+: RuntimeError: test\n){3}ddp.*IndexError.*\n\Z",
    "Every OOM kill": r"\Aoom-killed\ttrain\tcontainer main was killed.*\n\Z",
    "Failures by cause": r"\A +4 error\n +2 deleted\n +1 unschedulable\n +1 oom-killed\n\Z",
    "Warning Events since a time": r"unschedulable\tFailedScheduling\n",
    "Jobs whose pods were refused": r"\Afailedcreate-quota job/train\n\Z",
    "The pods that print the most": r"(?s)\A +37 team-a/ddp-slow-1.* 4 oom-killed/train\n",
    "What afterpod knows that it missed": r"\Aa gap: max-size\n\Z",
}


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """The demo's logs compressed, beside a plain file."""
    root = tmp_path_factory.mktemp("recipes") / "archive"
    afterpod("demo", "--archive", root)
    compress(root)
    with Scene(root) as scene:
        pod = scene.pod(namespace="oom-killed")
        scene.batch = lines("oom-killed", ["z"], container="main")
        pod.prints('a "line"', partial=True).prints(" in pieces")
        scene.gap("max-size")
        scene.reader_started()
    assert {path.suffix for path in root.glob("oom-killed/*.logs.*")} == {".gz", ".jsonl"}
    return root


@pytest.mark.parametrize("title", RECIPES)
def test_recipe(archive, title):
    program("jq")
    done = subprocess.run(["sh", "-c", RECIPES[title]], cwd=archive, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert re.search(EXPECTED[title], done.stdout), done.stdout
