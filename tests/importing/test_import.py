"""`afterpod import`, on files as kubectl, Windows and the runtimes save them."""

import asyncio
import gzip
import json
import os
import shutil

import pytest
import yaml

from afterpod import pipeline
from afterpod.archive.write.writer_settings import WriterSettings
from afterpod.history.workloads import WorkloadSettings
from afterpod.sources.cluster.tracker import ScopeSettings
from afterpod.sources.imports import input_formats, overlaps, saved_logs
from support import ALIASES
from support.product import afterpod, records
from support.replay import CAUSES, SCENARIOS, watch_lines
from support.sender import UID

SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-16-no-bom": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "no-last-newline": lambda text: text.rstrip("\n").encode(),
}
OBJECTS = list(
    {
        line["object"]["metadata"]["uid"]: line["object"] for line in watch_lines("oom-killed")
    }.values()
)
LIST = {"apiVersion": "v1", "items": OBJECTS, "kind": "List"}
FORMS = {
    "watch.jsonl": (SCENARIOS / "oom-killed" / "watch.jsonl").read_text(),
    "list.json": json.dumps(LIST, indent=4),
    "objects.json": "\n".join(json.dumps(each, indent=4) for each in OBJECTS),
    "list.yaml": yaml.safe_dump(LIST),
    "objects.txt": "# saved by hand\n"
    + yaml.safe_dump_all(OBJECTS).replace("'2026-12-25T11:29:13Z'", "2026-12-25T11:29:13Z"),
    f"ns_p_{UID}/main/0.log": "2026-01-01T00:00:00.5Z stdout P caf\n"
    "2026-01-01T00:00:01Z stdout F é\rx\n",
}


def run_import(archive, *paths):
    return asyncio.run(
        pipeline.import_files(
            paths, WriterSettings(archive, "import"), ScopeSettings(), WorkloadSettings()
        )
    )


def saved(folder, name, data):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return path


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    archive = tmp_path_factory.mktemp("everything")
    summary = afterpod("import", "--archive", archive, SCENARIOS).stdout
    for kind in ("diagnosis", "outcome", "log"):
        assert f" {len(records(archive, kind=kind)):,} {kind}" in summary
    return archive


def test_a_folder_of_recordings_gives_each_cause_and_twice_adds_nothing(everything):
    before = records(everything)
    ends = [r for r in before if r["kind"] == "end" and r["pod"].startswith("train")]
    assert {end["namespace"]: end["cause"] for end in ends} == CAUSES
    assert afterpod("import", "--archive", everything, SCENARIOS).stdout == "nothing new to add\n"
    assert records(everything) == before


def test_exits_and_ends_sort_after_their_last_line_and_lines_know_their_pod(everything):
    logs = records(everything, kind="log")
    assert all(line["node"] == "node-1" for line in logs)
    assert {line["workload"] for line in logs if line["namespace"] == "job-backoff"} == {
        "job/train"
    }
    for closing in records(everything, kind="exit") + records(everything, kind="end"):
        run = {key: closing[key] for key in ("uid", "container", "restart") if key in closing}
        own = [line["time"] for line in logs if run.items() <= line.items()]
        assert closing["time"] > max(own, default="") or closing["namespace"] == "node-lost"


def test_long_lines_bad_bytes_and_last_words_are_kept(everything):
    logs = records(everything, "success", kind="log")
    assert max(len(line["message"]) for line in logs) >= 40_000
    assert any("\\xff" in line["message"] for line in logs)
    assert any("\r" in line["message"] for line in logs)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("way", SAVED)
def test_the_way_a_file_was_saved_changes_nothing(tmp_path, form, way):
    plain, other = (
        saved(tmp_path / "plain", form, FORMS[form]),
        saved(tmp_path / way, form, SAVED[way](FORMS[form])),
    )
    assert (
        run_import(tmp_path / "a", plain).errors == run_import(tmp_path / "b", other).errors == []
    )
    found = records(tmp_path / "a")
    assert records(tmp_path / "b") == found
    assert found[-1].get("cause") == "oom-killed" or found[-1]["message"] == "café\rx"
    assert run_import(tmp_path / "a", other).added.total() == 0


@pytest.mark.parametrize("way", SAVED)
def test_lines_and_characters_that_span_read_blocks_stay_whole(tmp_path, way):
    text = "short\n" + "é😀" * 50_000 + "\n" + "😀\n" * 30_000
    assert run_import(tmp_path / "a", saved(tmp_path, "long", SAVED[way](text))).errors == []
    assert [record["message"] for record in records(tmp_path / "a")] == text.splitlines()


def test_a_list_as_the_api_gives_it_has_no_kind_in_its_items(tmp_path):
    pod = {key: value for key, value in OBJECTS[0].items() if key not in ("kind", "apiVersion")}
    listed = saved(
        tmp_path, "pods", json.dumps({"kind": "PodList", "apiVersion": "v1", "items": [pod]})
    )
    assert run_import(tmp_path / "a", listed).added["end"] == 1


def test_a_log_that_grew_rotated_and_was_gzipped_adds_only_its_new_lines(tmp_path):
    def log(*numbers):
        return "".join(f"2026-01-01T01:00:0{n}.25+01:00 stderr F line {n}\n" for n in numbers)

    name = f"pods/ns_p_{UID}/main/0.log"
    saved(tmp_path, name, log(1, 2))
    run_import(tmp_path / "a", tmp_path / "pods")
    saved(tmp_path, name + ".20260101-000004.gz", gzip.compress(log(1, 2, 3).encode()))
    target = saved(tmp_path, name, log(4))
    (tmp_path / "containers").mkdir()
    (tmp_path / "containers" / f"p_ns_main-{'a' * 64}.log").symlink_to(target)
    run_import(tmp_path / "a", tmp_path / "pods", tmp_path / "containers")
    assert [(r["time"], r["message"], r["uid"]) for r in records(tmp_path / "a")] == [
        (f"2026-01-01T00:00:0{n}.250000000Z", f"line {n}", UID) for n in (1, 2, 3, 4)
    ]


def test_a_line_that_was_copied_in_half_comes_again_whole(tmp_path):
    text = "".join(
        f"2026-01-01T00:00:00.1Z stdout F {line}\n" for line in ("first", "loss=0.12345")
    )
    for length in (-4, None):
        run_import(tmp_path / "a", saved(tmp_path, f"ns_p_{UID}/main/0.log", text[:length]))
    assert [r["message"] for r in records(tmp_path / "a")] == ["first", "loss=0.12", "loss=0.12345"]


@pytest.mark.parametrize("name", ["train.log", f"ns_p_{UID}/main/0.log"])
def test_a_copy_that_was_cut_short_repeats_no_whole_line_of_a_fuller_one(tmp_path, name):
    tag = "stdout F " * name.endswith("0.log")
    text = "".join(f"2026-01-01T00:00:0{n}.000000000Z {tag}step {n}\n" for n in range(5))
    for copy in (text, text[: text.index("ep 3")]):
        run_import(tmp_path / "a", saved(tmp_path, name, copy))
    found = [line["message"] for line in records(tmp_path / "a")]
    assert found == [*(f"step {n}" for n in range(5)), "st"]


def test_docker_logs_are_joined_and_find_their_pod_by_container_id(tmp_path):
    container_id = OBJECTS[0]["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]
    entries = [
        {"log": text, "stream": "stdout", "time": "2026-01-01T00:00:00.1Z"}
        for text in ("a", "b\n", "\n", "last")
    ]
    saved(
        tmp_path / "in",
        f"train_oom-killed_main-{container_id}.log",
        "\n".join(map(json.dumps, entries)),
    )
    saved(tmp_path / "in", "z.json", FORMS["list.json"])
    run_import(tmp_path / "a", tmp_path / "in")
    logs = records(tmp_path / "a", kind="log", uid=OBJECTS[0]["metadata"]["uid"], restart=0)
    assert [(line["message"], line.get("partial")) for line in logs] == [
        ("ab", None),
        ("", None),
        ("last", True),
    ]


def test_namespaces_and_labels_choose_what_is_imported(tmp_path):
    afterpod(
        "import",
        "--archive",
        tmp_path,
        "-n",
        "success",
        "-n",
        "oom-killed",
        "-l",
        "job-name",
        SCENARIOS,
    )
    assert {record["namespace"] for record in records(tmp_path)} == {"success"}
    assert records(tmp_path, kind="log")


@pytest.mark.parametrize(
    ("name", "data", "said"),
    [
        ("cut.jsonl", FORMS["watch.jsonl"][:-50], "cut.jsonl:12: not valid JSON"),
        ("cut.json", FORMS["list.json"][:500], "not valid JSON"),
        ("bad.yaml", "kind: Pod\n  name: [", "bad.yaml:2: not valid YAML"),
        (
            "odd.json",
            '{"apiVersion":"v1","kind":"Pod","metadata":{"name":5}}',
            "not a valid Pod: Expected `str`",
        ),
        (
            "manifest.yaml",
            "apiVersion: v1\nkind: Pod\nmetadata: {name: p}",
            "p has no metadata.uid",
        ),
        (
            "time.json",
            FORMS["list.json"].replace("2026-12-25T11:29:13Z", "noon"),
            "'noon' is not a time",
        ),
        ("table.txt", "NAME  READY  STATUS\n", "a table from `kubectl get` has too few"),
        ("describe.txt", "Name:      p\nNamespace: ml\n", "`kubectl describe` leaves out the uid"),
        ("ticket.txt", "It looks so:\n" + FORMS["list.json"], "text is above the JSON or YAML"),
        ("aliases.yaml", ALIASES, "aliases.yaml:7: not valid YAML: its aliases expand"),
        ("loop.yaml", "kind: List\nitems: &a [*a]", "an alias contains itself"),
        ("deep.yaml", "items: " + "[" * 500 + "]" * 500, "nested more than 200 deep"),
        ("digits.json", '{"a":%s}' % ("9" * 5000), "a number has more than 4,300 digits"),
        ("wide.json", '{\n"a":%s}' % ("9" * 5000), "a number has more than 4,300 digits"),
        ("digits.yaml", "a: " + "9" * 5000, "a number has more than 4,300 digits"),
        (
            "cut.gz",
            gzip.compress(FORMS["watch.jsonl"].encode())[:-30],
            "cut.gz: Compressed file ended",
        ),
        ("evil\x1b[2J", b"\x00\xff\x01", "evil\\x1b[2J"),
        ("missing", None, "missing: does not exist"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 15 else "",
)
def test_a_bad_file_is_named_and_costs_no_other(tmp_path, name, data, said):
    bad = tmp_path / name if data is None else saved(tmp_path, name, data)
    done = afterpod(
        "import",
        "--archive",
        tmp_path / "a",
        bad,
        SCENARIOS / "success" / "watch.jsonl",
        check=False,
    )
    assert done.returncode == 1
    assert said in done.stderr
    assert records(tmp_path / "a", "success", cause="succeeded", kind="end")


def test_a_line_past_the_limit_is_refused_and_those_before_it_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(input_formats, "MAX_LINE_CHARACTERS", 1 << 17)
    text = "".join(f"2026-01-01T00:00:00.1Z stdout F {line}\n" for line in ("a", "x" * (1 << 19)))
    (error,) = run_import(tmp_path / "a", saved(tmp_path, f"ns_p_{UID}/main/0.log", text)).errors
    assert "0.log:2: the line is longer than the limit of 128 KiB" in error
    assert [line["message"] for line in records(tmp_path / "a")] == ["a"]


@pytest.mark.parametrize("form", ["list.json", "list.yaml"])
@pytest.mark.parametrize("prompt", ["", "$ ", "me@box:~/ml$ ", "[me@box ~]$ ", "PS C:\\> "])
def test_a_command_that_was_pasted_with_its_output_changes_nothing(tmp_path, form, prompt):
    pasted = saved(tmp_path, "pasted.txt", f"{prompt}kubectl get pods -o json\n{FORMS[form]}")
    assert run_import(tmp_path / "a", pasted).errors == []
    run_import(tmp_path / "b", saved(tmp_path, form, FORMS[form]))
    assert records(tmp_path / "a") == records(tmp_path / "b")


@pytest.mark.parametrize(
    "order", [(0, 1), (1, 0), (0, 2), (2, 0), (3, 2), (2, 3), (0, 1, 2), (1, 0, 1, 0)], ids=str
)
@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("train.log", "step {}"),
        ("train.log", "2026-01-01T00:00:{0:02}.000000000Z step {0}"),
        (f"ns_p_{UID}/main/0.log", "2026-01-01T00:00:{0:02}.5Z stdout F step {0}"),
    ],
    ids=["plain", "timestamps", "cri"],
)
def test_overlapping_copies_of_a_log_give_each_line_once(tmp_path, name, form, order):
    windows = [(range(1, 7), range(4, 10), range(12), range(3, 7))[each] for each in order]
    for window in windows:
        copy = saved(tmp_path, name, "".join(form.format(n) + "\n" for n in window))
        os.utime(copy, (1e9, 1e9))
        run_import(tmp_path / "a", copy)
    lines = sorted(records(tmp_path / "a", kind="log"), key=lambda line: line["time"])
    assert [line["message"] for line in lines] == [
        f"step {n}" for n in sorted(set().union(*windows))
    ]


@pytest.mark.parametrize("first", ["==> 0.log <==", "2026-01-01T00:00:00.5Z stdout F start"])
def test_a_file_that_only_begins_like_an_imported_one_loses_no_line(tmp_path, first):
    for steps in ((7, 8, 9), (1, 2, 3, 4), (1, 2, 3, 4), (7, 8, 9)):
        text = "".join(f"\n2026-01-01T00:00:0{n}.5Z stdout F step {n}" for n in steps)
        run_import(tmp_path / "a", saved(tmp_path, f"ns_p_{UID}/main/0.log", first + text))
    found = [line["message"] for line in records(tmp_path / "a")]
    assert [text[-1] for text in found if "step" in text] == list("7891234")


def test_a_long_file_that_has_grown_is_known_by_its_beginning(tmp_path, monkeypatch):
    monkeypatch.setattr(overlaps, "REMEMBERED_LINES", 2)
    monkeypatch.setattr(saved_logs, "PART_LINES", 4)
    text = "".join(f"2026-01-01T00:00:{n}.5Z stdout F step {n}\n" for n in range(10, 40))
    for length in (len(text) // 2 - 2, None, None):
        run_import(tmp_path / "a", saved(tmp_path, f"ns_p_{UID}/main/0.log", text[:length]))
    found = [int(line["message"][5:]) for line in records(tmp_path / "a")]
    assert found == [*range(10, 24), 2, *range(24, 40)]


def test_pieces_of_a_line_are_joined_across_the_parts_of_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr(saved_logs, "PART_LINES", 2)
    pieces = "stdout F a", "stdout P b", "stdout P c", "stderr F x", "stdout F d", "stdout F e"
    text = "".join(f"2026-01-01T00:00:0{n}.5Z {piece}\n" for n, piece in enumerate(pieces))
    for _ in range(2):
        run_import(tmp_path / "a", saved(tmp_path, f"ns_p_{UID}/main/0.log", text))
    assert [line["message"] for line in records(tmp_path / "a")] == ["a", "x", "bcd", "e"]


def test_estimated_times_keep_their_order_across_a_second(tmp_path):
    os.utime(path := saved(tmp_path, "train.log", "a\nb\nc\n"), ns=(0, 989_999_998))
    run_import(tmp_path / "a", path)
    assert [line["time"][17:] for line in records(tmp_path / "a")] == [
        "00.999999998Z",
        "00.999999999Z",
        "01.000000000Z",
    ]


@pytest.mark.parametrize("before", ["", "pulled\n"])
def test_the_log_of_another_run_with_the_same_name_is_imported_whole(tmp_path, before):
    logs = f"{before}start\nload\ntrain\nKeyError\n", "start\nload\ntrain\nValueError\n"
    for log in logs:
        run_import(tmp_path / "a", saved(tmp_path, "train.log", log))
    assert [line["message"] for line in records(tmp_path / "a")] == "".join(logs).split()


def test_lines_without_times_are_never_skipped_as_an_overlap_in_silence(tmp_path):
    run_import(tmp_path / "a", saved(tmp_path, "train.log", "start\nload\ntrain\nsave\n"))
    result = run_import(tmp_path / "a", saved(tmp_path, "train.log", "load\ntrain\nsave\nend\n"))
    assert "skipped 3 line(s)" in result.notes[-1]


def test_lines_that_may_have_been_printed_again_are_kept_with_a_note(tmp_path):
    run_import(tmp_path / "a", saved(tmp_path, "train.log", "start\nwaiting\nwaiting\n"))
    result = run_import(tmp_path / "a", saved(tmp_path, "train.log", "waiting\nwaiting\ndone\n"))
    assert len(records(tmp_path / "a", message="waiting")) == 4
    assert "kept 2 line(s)" in result.notes[-1]


@pytest.mark.parametrize(
    "first", ["epoch 1", "[rank0]: ready", '{"level":"info","msg":"ready"}', "# ready", "---"]
)
def test_why_names_the_error_in_the_output_of_kubectl_logs(tmp_path, first):
    error = "ERROR: could not connect to db: connection refused"
    path = saved(tmp_path, "Train 2.log", f"{first}\n{error}\n")
    answer = json.loads(afterpod("why", "--from", path, "-o", "json").stdout)
    assert (answer["target"], answer["diagnosis"]["line"]) == ("pod/train-2", error)
    assert answer["last_lines"]["lines"] == [first, error]
    assert "cause" not in answer


def test_the_output_of_kubectl_logs_joins_the_pod_that_its_name_or_prefix_gives(tmp_path):
    files = {"train.log": "one\n", "all.log": "[pod/train/main] two\n[pod/other/app] three\n"}
    for name, text in (files | {"pods.json": FORMS["list.json"], "notes.txt": "no log"}).items():
        saved(tmp_path / "in", name, text)
    run_import(tmp_path / "a", tmp_path / "in")
    uid = OBJECTS[0]["metadata"]["uid"]
    assert {
        line["message"]: (line["namespace"], line["pod"], line["container"], line.get("uid"))
        for line in records(tmp_path / "a", kind="log")
    } == {
        "one": ("oom-killed", "train", "main", uid),
        "two": ("oom-killed", "train", "main", uid),
        "three": ("_other", "other", "app", None),
    }


def test_a_log_that_names_no_pod_and_a_line_that_is_no_log_are_both_kept(tmp_path):
    path = saved(tmp_path, "copy.log", "2026-01-01T00:00:00.1Z stdout F good\ngarbage\n")
    assert "its path names no pod" in afterpod("import", "--archive", tmp_path / "a", path).stderr
    assert [record["message"] for record in records(tmp_path / "a", "_other")] == [
        "good",
        "garbage",
    ]


@pytest.mark.parametrize("damaged", ["0.1Z stdout F cut", '[cut] {"a": 1}', "cut\0\0"])
@pytest.mark.parametrize(
    "line",
    [
        "2026-01-01T00:00:00.1Z stdout F good",
        '{"log":"good\\n","stream":"stdout","time":"2026-01-01T00:00:00.1Z"}',
    ],
)
def test_a_log_with_a_damaged_first_line_is_kept_whole_and_in_order(tmp_path, damaged, line):
    path = saved(tmp_path, "copy.log", f"{damaged}\n{line}\n")
    assert run_import(tmp_path / "a", path).errors == []
    first, second = records(tmp_path / "a", "_other")
    assert (first["message"], second["message"]) == (damaged, "good")
    assert (first["time"], list(first["fields"])) == (second["time"], ["unreadable"])


def test_progress_counts_every_byte(tmp_path):
    shutil.copytree(SCENARIOS / "success" / "logs", tmp_path / "logs")
    shutil.copy(SCENARIOS / "success" / "watch.jsonl", tmp_path / "logs")
    steps = []
    settings = WriterSettings(tmp_path / "a"), ScopeSettings(), WorkloadSettings()
    asyncio.run(
        pipeline.import_files([tmp_path / "logs"], *settings, lambda *step: steps.append(step))
    )
    size = sum(path.stat().st_size for path in (tmp_path / "logs").rglob("*") if path.is_file())
    assert sum(count for count, _ in steps) == steps[0][1] == size
