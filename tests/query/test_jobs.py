"""`why` on recordings of real PyTorch jobs. Each expect.json says what happened in its job."""

import json
import re

import pytest

from support import REPO
from support.cases import cases_in, check_archive
from support.scenes import ask

CASES = cases_in(REPO / "tests/recordings/jobs")
SCREEN_LINES = 45


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    root = tmp_path_factory.mktemp("jobs") / "archive"
    ask(root, "import", *(case / "input" for case in CASES))
    return root


def why(jobs, *args):
    return ask(jobs, "why", *args).stdout


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_each_job_is_explained_on_one_screen(jobs, case):
    expected = json.loads((case / "expect.json").read_bytes())
    check_archive(jobs, expected)
    text = why(jobs, expected["target"])
    assert text.count("\n") <= SCREEN_LINES
    assert not re.search(r"   (Pulled|Created|Started|Gone)   ", text)
    assert re.search(r"   Started   ", why(jobs, expected["target"], "--all"))


def test_the_error_comes_first_then_its_excerpt_then_what_to_do(jobs):
    text = why(jobs, "job/ddp-slow")
    assert text.startswith("job/ddp-slow: error: [rank1]: IndexError: Target 7 is out of bounds.\n")
    assert text.index("Traceback") < text.index("\nNext\n") < text.index("\nPods\n")
    assert "wandb" not in text
    assert why(jobs, "job/ddp-slow", "--lines", 3).count("wandb") == 4  # the last line has it twice


def test_a_culprit_that_was_deleted_while_exiting_is_told_from_its_victims(jobs):
    answer = json.loads(why(jobs, "job/ddp-late", "-o", "json"))
    pods = {pod["index"]: pod for pod in answer["pods"]}
    assert (answer["cause"], answer["culprit_evidence"]) == ("error", "named")
    assert (pods[0]["cause"], pods[0]["diagnosis"]) == ("deleted", answer["diagnosis"])
    assert [pods[index]["diagnosis"].get("blames_peer") for index in range(3)] == [None, True, True]
    assert list(answer["diagnosis"]) == [
        *("line", "excerpt", "pod", "uid", "container", "restart", "time", "signature")
    ]
    victim = json.loads(why(jobs, pods[1]["pod"], "-o", "json"))
    assert "`why job/ddp-late`" in victim["next_step"]


def test_a_kill_for_memory_stays_the_headline(jobs):
    first, *rest = why(jobs, "job/loader").splitlines()
    assert "700Mi" in first
    assert any("DataLoader worker" in line for line in rest)


@pytest.mark.parametrize(
    "command", ["why job/sweep", "why -l job-name=sweep", "ls --failed job/sweep", "why no/node-1"]
)
def test_a_sweep_is_grouped_by_error(jobs, command):
    groups = re.findall(
        r"(?m)^  (\d+) +error +sweep-\S+ +(\w+):", ask(jobs, *command.split()).stdout
    )
    assert groups == [("5", "ValueError"), ("4", "FileNotFoundError"), ("3", "RuntimeError")]


def test_a_cut_table_shows_each_kind_of_failure_and_no_healthy_pod(jobs):
    table = why(jobs, "job/sweep").partition("\nPods\n")[2].partition("\n\n")[0].splitlines()
    assert {"2", "4", "13"} <= {row.split()[0] for row in table}
    assert [row for row in table if "succeeded" in row] == ["  and 25 more: 18 succeeded, 7 error"]


def test_ls_has_a_diagnosis_for_each_failed_pod(jobs):
    rows = list(map(json.loads, ask(jobs, "ls", "job/sweep", "-o", "json").stdout.splitlines()))
    assert [row["uid"] for row in rows if row["cause"] == "error"] == [
        row["diagnosis"]["uid"] for row in rows if "diagnosis" in row
    ]


def test_a_frozen_progress_bar_is_not_taken_for_recent_output(jobs):
    answer = json.loads(why(jobs, "job/hang2", "-o", "json"))
    stall = answer["stall"]
    assert (stall["deadline_seconds"], stall["progress_seconds"]) == (120, 20)
    assert "silent_seconds" not in stall
    assert "hung" in answer["next_step"]


def test_what_changed_leaves_out_what_the_controller_generates(jobs):
    changes = json.loads(why(jobs, "job/nightly", "-o", "json"))["last_success"]["changes"]
    assert [(change["field"], change.get("key")) for change in changes] == [
        *(("image", None), ("digest", None), ("limit", "memory"), ("request", "memory")),
        ("label", "git-sha"),
    ]


def test_logs_of_failed_pods_and_without_the_frames_of_a_bar(jobs):
    lines = ask(jobs, "logs", "job/sweep", "--failed").stdout.splitlines()
    assert len({line.split()[0] for line in lines}) == 12
    everywhere = ask(jobs, "logs", "--failed").stdout
    assert ("sweep-2-" in everywhere, "sweep-0-" in everywhere) == (True, False)
    assert b"\r" in ask(jobs, "logs", "job/hang2").stdout_bytes
    _, bar, end = ask(jobs, "logs", "job/hang2", "--collapse").stdout_bytes.decode().split("\n")
    assert (bar.count("epoch 3"), "296/1000" in bar, end) == (1, True, "")


def test_wait_ends_with_the_error(jobs):
    text = ask(jobs, "wait", "job/ddp-late", "--timeout", 0, status=1).stdout
    assert "job/ddp-late: error: [rank0]: FileNotFoundError" in text
