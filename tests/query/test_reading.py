"""The readers on archives in every state, and what they do for the shell."""

import gzip
import json
import os
import random
import re
import shutil
import subprocess
import sys

import pytest

from support.product import afterpod, environment
from support.scenes import Scene, ask, compress
from support.writing import bytes_read

TEXTS = [f"{number} {'x' * 300}" for number in range(3000)]


@pytest.fixture
def archive(tmp_path):
    with Scene(tmp_path / "archive") as scene:
        pods = [scene.pod(name).start() for name in ("train", "other")]
        for pod in pods:
            for start in range(0, len(TEXTS), 100):
                pod.prints(*TEXTS[start : start + 100], at=2 + start / 1000)
            pod.exit(1).seal(len(TEXTS))
    return scene.root


def indexes(root):
    return list(root.glob(".afterpod/index/ml/*.idx"))


def missing(root):
    shutil.rmtree(root / ".afterpod")


def stale(root):
    for path in indexes(root):
        path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:2]))


def damaged(root):
    for path in indexes(root):
        data = path.read_bytes()
        path.write_bytes(data[: len(data) // 3] + random.Random(1).randbytes(500) + data[-99:])


def gzipped_by_hand(root):
    subprocess.run(["gzip", "-f", *root.glob("ml/*.jsonl")], check=True)


def torn(root):
    for path in root.glob("ml/*.jsonl"):
        with path.open("ab") as file:
            file.write(b'{"time":"2026-01-01T00:00:03.000000000Z","kind":"log","pod":"train","u')


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("change", [indexes, missing, stale, damaged, gzipped_by_hand, torn])
def test_answers_do_not_depend_on_the_index_or_compression(archive, change, is_compressed):
    questions = [("why", "train", "-o", "json"), ("logs", "train"), ("logs", "train", "--tail", 5)]
    questions.append(("ls", "-o", "json"))
    before = [ask(archive, *question).output for question in questions]
    assert json.loads(before[0])["pods"][0]["logs"] == "complete"
    assert before[1].splitlines() == TEXTS
    if is_compressed:
        compress(archive)
    change(archive)
    files = {path: path.stat().st_mtime_ns for path in archive.rglob("*")}
    assert [ask(archive, *question).output for question in questions] == before
    assert {path: path.stat().st_mtime_ns for path in archive.rglob("*")} == files


def test_a_tail_reads_only_the_last_of_its_pods_blocks(archive):
    def tail():
        assert ask(archive, "logs", "train", "--tail", 5).stdout.splitlines() == TEXTS[-5:]

    tail()
    assert bytes_read(tail) < len("".join(TEXTS)) * 0.6


@pytest.mark.parametrize("is_compressed", [False, True])
def test_damage_gets_a_warning_and_the_rest_is_still_read(archive, is_compressed):
    if is_compressed:
        compress(archive)
    [path] = archive.glob("ml/*.logs.*")
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 5)
        file.write(bytes(900))
    result = ask(archive, "logs", "train")
    assert path.name in result.stderr
    assert len(TEXTS) / 2 < len(result.stdout.splitlines()) < len(TEXTS)
    assert '"incomplete"' in ask(archive, "why", "train", "-o", "json").stdout


def test_a_cut_gzip_file_gives_what_it_has(archive):
    [path] = archive.glob("ml/*.logs.*")
    packed = gzip.compress(path.read_bytes())
    path.with_name(f"{path.name}.gz").write_bytes(packed[: len(packed) * 9 // 10])
    path.unlink()
    result = ask(archive, "logs", "train")
    assert "is damaged" in result.stderr
    assert result.stdout.splitlines() == TEXTS


def test_a_team_reads_its_namespace_in_a_root_that_it_can_only_pass_through(archive):
    # Root is bound by modes once it has given up the right to override them.
    unprivileged = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] * (os.geteuid() == 0)

    def run(*args):
        argv = [*unprivileged, sys.executable, "-m", "afterpod", *args, "--archive", archive]
        return subprocess.run(argv, env=environment(), capture_output=True, text=True)

    (archive / "secret").mkdir(0)
    for path in (archive / "ml").iterdir():
        path.chmod(0o444)
    try:
        assert "cannot read" in run("ls").stderr
        archive.chmod(0o111)
        answer = run("why", "train", "-n", "ml")
        assert (answer.returncode, answer.stderr) == (0, "")
        assert "name your namespace with -n" in run("why", "train").stderr
        assert "train (in ml)" in run("why", "trian", "-n", "ml").stderr
    finally:
        archive.chmod(0o755)
        (archive / "secret").rmdir()


def test_records_that_two_writers_hold_count_once(recorded, tmp_path):
    shutil.copytree(recorded / "init-crashloop", tmp_path / "init-crashloop")
    for verb in ("why", "events", "ls"):
        question = verb, "train", "-n", "init-crashloop", "-o", "json"
        once, twice = ask(recorded, *question), ask(recorded, *question, "--archive", tmp_path)
        assert twice.stdout.replace(f" --archive {tmp_path}", "") == once.stdout


def test_a_missing_or_newer_archive_is_named(tmp_path):
    assert "no archive at" in ask(tmp_path / "nowhere", "ls", status=1).stderr
    (tmp_path / ".afterpod").mkdir()
    (tmp_path / ".afterpod/format").write_text("2\n")
    assert "upgrade afterpod" in ask(tmp_path, "ls", status=1).stderr


@pytest.mark.parametrize("verb", ["why", "logs", "events", "ls"])
def test_no_match_gets_near_names_and_other_namespaces(recorded, verb):
    assert (
        "train-worker-0 (in name-reuse)" in ask(recorded, verb, "train-wroker-0", status=1).stderr
    )
    assert "job/train (in" in ask(recorded, verb, "tfjob/train", status=1).stderr
    elsewhere = ask(recorded, verb, "urgent", "-n", "success", status=1)
    assert "It is in namespace preemption." in elsewhere.stderr


@pytest.mark.parametrize(
    "args",
    [
        ("why",),
        ("why", "job/"),
        ("ls", "--since", "5"),
        ("logs", "--tail", "x"),
        ("logs", "-C", 1),
        ("ls", "-n", "../x"),
        ("ls", "--until", "2026-13-01"),
    ],
)
def test_usage_errors_exit_2(recorded, args):
    assert ask(recorded, *args, status=2).stderr


def test_pods_cannot_drive_the_terminal(scene):
    nasty = "\x1b]0;title\x07\x1b[2J\x9b31m\u202eevil\r\nforged"
    pod = scene.pod().event(nasty, nasty, 0, "Warning").start().prints(f"{nasty}\x08")
    pod.exit(1, message=nasty)
    for verb in (
        ["why", "train"],
        ["events"],
        ["ls", "-o", "wide"],
        ["wait", "train", "--timeout", 0],
    ):
        for form in ([], ["-o", "json"]):
            output = scene.ask(*verb, *form, status=int(verb[0] == "wait")).output
            assert "forged" in output
            assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]|\nforged", output)


@pytest.mark.parametrize(
    ("words", "wanted"),
    [
        ("why -n preemption ", ["train", "urgent"]),
        ("logs pod/train-wo", ["pod/train-worker-0"]),
        ("wait jo", ["job/train"]),
        ("ls -n oom-", ["oom-child-exit-0", "oom-killed", "oom-restarted"]),
    ],
)
def test_bash_completes_targets_and_namespaces(recorded, tmp_path, words, wanted):
    (tmp_path / "afterpod").write_text(f'#!/bin/sh\nexec {sys.executable} -m afterpod "$@"')
    (tmp_path / "afterpod").chmod(0o755)
    verb, *rest = words.split(" ")
    typed = ["afterpod", verb, "--archive", str(recorded), *rest]
    script = f"""
        PATH={tmp_path}:$PATH
        eval "$(_AFTERPOD_COMPLETE=bash_source afterpod)"
        COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
        _afterpod_completion afterpod
        echo "${{COMPREPLY[@]}}"
    """
    done = subprocess.run(
        ["bash", "-c", script, "-", *typed], env=environment(), capture_output=True
    )
    assert done.stdout.decode().split() == wanted, done.stderr


def test_readers_import_nothing_slow(recorded):
    done = afterpod("why", "urgent", "--archive", recorded, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = set(re.findall(r"\| +(\w+)", done.stderr))
    assert "msgspec" in imported
    assert not imported & {
        "kubernetes",
        "asyncio",
        "prometheus_client",
        "jinja2",
        "rich",
    }
