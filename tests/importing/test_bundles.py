"""What people attach to tickets: cluster dumps, must-gather and troubleshoot.sh bundles."""

import asyncio
import gzip
import io
import json
import tarfile
import tempfile
import zipfile

import pytest
import yaml

from afterpod import pipeline
from afterpod.archive.write.writer_settings import WriterSettings
from afterpod.history.workloads import WorkloadSettings
from afterpod.query.model import Scope, Target
from afterpod.query.service import QueryService
from afterpod.sources.cluster.tracker import ScopeSettings
from afterpod.sources.imports import packed_files, text_logs
from support.product import afterpod, records
from support.sender import UID

# Not in alphabetical order, with a repeat, a blank line, and lines that look like other formats.
LINES = [
    '{"kind":"Pod","stream":"stdout"}',
    "zebra",
    "",
    "zebra",
    "10%\r20%",
    "---",
    "café is closed",
]
GATHERED = "must-gather/image/namespaces/shop"
SUPPORT = "support-bundle/cluster-resources"


def ended(minute, code=1):
    times = {
        "startedAt": f"2026-01-01T00:0{minute}:00Z",
        "finishedAt": f"2026-01-01T00:0{minute}:30Z",
    }
    return {"terminated": {"exitCode": code, "reason": "Error", **times}}


def pod(uid=UID, phase="Failed", container="app", **status):
    status = {"name": container, "restartCount": 0, "state": ended(1)} | status
    created = {"creationTimestamp": "2026-01-01T00:00:00Z", "resourceVersion": "5"}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "till", "namespace": "shop", "uid": uid, **created},
        "spec": {"containers": [{"name": container}], "nodeName": "n1"},
        "status": {"phase": phase, "containerStatuses": [status]},
    }


def listed(*items, kind="PodList"):
    return {"apiVersion": "v1", "items": list(items), "kind": kind}


def as_json(value):
    return json.dumps(value, indent=4) + "\n"


def text(lines):
    return "".join(f"{line}\n" for line in lines)


def stamped(lines, minute=1):
    return text(f"2026-01-01T00:0{minute}:0{n}.000000001Z {line}" for n, line in enumerate(lines))


def marked(log, container="app"):
    about = f"logs for container {container} of pod shop/till ====\n"
    return f"==== START {about}{log}==== END {about}"


def dump_stream(dumps, separator=""):
    empty = dumps(listed(kind="EventList"))
    parts = [empty, dumps(listed(pod())) + marked(text(LINES)), empty]
    return {"dump.txt": separator.join(parts) + "Cluster info dumped to standard output\n"}


def must_gather(subject, **logs):
    return {
        f"{GATHERED}/core/pods.yaml": yaml.safe_dump(listed(subject)),
        f"{GATHERED}/pods/till/till.yaml": yaml.safe_dump(subject),
        f"{GATHERED}/core/secrets.yaml": "not: [read",
        "must-gather/image/host_service_logs/kubelet.log": "[unit] started\n",
    } | {f"{GATHERED}/pods/till/app/app/logs/{name}.log": log for name, log in logs.items()}


def troubleshoot(subject, logs):
    return {
        f"{SUPPORT}/pods/shop.json": as_json(listed(subject)),
        f"{SUPPORT}/pods-errors.json": '{"other": "forbidden"}',
        "support-bundle/analysis.json": '[\n{"password": ***HIDDEN***}]',
    } | {f"{SUPPORT}/pods/logs/shop/till/{name}.log": log for name, log in logs.items()}


BUNDLES = {
    "dump-json": dump_stream(as_json),
    "dump-yaml": dump_stream(yaml.safe_dump, "---\n"),
    "dump-yaml-unseparated": dump_stream(yaml.safe_dump),
    "dump-folder": {
        "shop/pods.yaml": yaml.safe_dump(listed(pod())),
        "shop/till/logs.txt": marked(text(LINES).removesuffix("\n")),
    },
    "must-gather": must_gather(pod(), current=stamped(LINES), previous=""),
    "must-gather-insecure": must_gather(pod(), current="", **{"current.insecure": stamped(LINES)}),
    "troubleshoot": troubleshoot(pod(), {"app": text(LINES)}),
    "troubleshoot-stamped": troubleshoot(pod(), {"app": stamped(LINES)}),
    "troubleshoot-early": {
        f"{SUPPORT}/pods/shop.json": as_json(
            [{key: pod()[key] for key in ("metadata", "spec", "status")}]
        ),
        "support-bundle/collector/till.log": text(LINES),
    },
}


def as_bytes(data):
    return data if isinstance(data, bytes) else data.encode()


def as_folder(path, files):
    for name, data in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(as_bytes(data))
    return path


def as_tar(path, files, *other_members):
    with tarfile.open(path, "w:gz", compresslevel=1) as tar:
        for member in other_members:
            tar.addfile(member)
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(as_bytes(data))
            tar.addfile(member, io.BytesIO(as_bytes(data)))
    return path


def as_zip(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as packed:
        for name, data in files.items():
            packed.writestr(name, data)
    return path


def as_windows_zip(path, files):
    converted = {name: data.replace("\n", "\r\n").encode("utf-16") for name, data in files.items()}
    return as_zip(path, {name.replace("/", "\\"): data for name, data in converted.items()})


def as_tar_in_zip(path, files):
    return as_zip(path, {"bundle.tar.gz": as_tar(path, files).read_bytes()})


@pytest.fixture
def archive(tmp_path):
    return tmp_path / "archive"


def run_import(archive, *paths, **scope):
    settings = WriterSettings(archive, "import"), ScopeSettings(**scope), WorkloadSettings()
    return asyncio.run(pipeline.import_files(paths, *settings))


def lines_of(archive, *fields):
    by_time = sorted(records(archive, kind="log"), key=lambda line: line["time"])
    if not fields:
        return [line["message"] for line in by_time]
    return [(*map(line.get, fields), line["message"]) for line in by_time]


def why(archive):
    return QueryService([archive], warn=pytest.fail).why(Target("till"), Scope()).answer


@pytest.mark.parametrize(
    ("kind", "pack"),
    [(kind, as_folder) for kind in BUNDLES]
    + [(kind, as_tar) for kind in ("must-gather", "troubleshoot")]
    + [("dump-json", as_windows_zip), ("troubleshoot", as_windows_zip)]
    + [("dump-folder", as_zip), ("must-gather", as_tar_in_zip)],
)
def test_a_bundle_gives_the_ending_and_the_lines_in_order_once(tmp_path, archive, kind, pack):
    bundle = pack(tmp_path / "bundle", BUNDLES[kind])
    result = run_import(archive, bundle)
    assert result.errors == result.notes == []
    assert lines_of(archive, "uid", "container", "restart") == [(UID, "app", 0, x) for x in LINES]
    (exited,) = records(archive, kind="exit")
    logs = records(archive, kind="log")
    assert not any("stream" in line for line in logs)
    assert len({line["time"] for line in logs}) == len(LINES)
    assert all("2026-01-01T00:01" < line["time"] < exited["time"] for line in logs)
    has_times = kind.startswith("must-gather") or kind.endswith("stamped")
    assert all(
        line.get("fields") == (None if has_times else {"time_estimated": True}) for line in logs
    )
    answer = why(archive)
    assert (answer.cause, answer.pods[0].logs) == ("error", "unverified")
    assert run_import(archive, bundle).added.total() == 0


RESTARTED = {"phase": "Running", "restartCount": 2, "lastState": ended(1)}
RUNNING = pod(**RESTARTED, state={"running": {"startedAt": "2026-01-01T00:01:30Z"}})
WAITING = pod(**RESTARTED, state={"waiting": {"reason": "CrashLoopBackOff"}})


@pytest.mark.parametrize(
    ("files", "wanted"),
    [
        (
            must_gather(RUNNING, current=stamped(["up"], 2), previous=stamped(["died"])),
            [(1, "died"), (2, "up")],
        ),
        (
            troubleshoot(RUNNING, {"app": "up\n", "app-previous": "died\n"}),
            [(1, "died"), (2, "up")],
        ),
        # In a back-off, kubelet answers both requests with the run that has just ended.
        (
            must_gather(WAITING, current=stamped(["died"]), previous=stamped(["died"])),
            [(2, "died")],
        ),
        (troubleshoot(WAITING, {"app": "died\n", "app-previous": "died\n"}), [(2, "died")]),
        (troubleshoot(pod(container="app-previous"), {"app-previous": "up\n"}), [(0, "up")]),
    ],
)
def test_a_previous_log_belongs_to_the_run_that_kubelet_means(tmp_path, archive, files, wanted):
    run_import(archive, as_folder(tmp_path / "in", files))
    assert lines_of(archive, "restart") == wanted


def test_rotated_files_of_a_must_gather_come_before_the_current_log(tmp_path, archive):
    files = must_gather(pod(), current=stamped(["new"]))
    rotated = f"{GATHERED}/pods/till/app/app/logs/rotated/0.log.20260101-000030.gz"
    files[rotated] = gzip.compress(b"2026-01-01T00:00:10.5Z stdout F old\n")
    run_import(archive, as_tar(tmp_path / "in.tgz", files))
    assert lines_of(archive, "uid", "restart") == [(UID, 0, "old"), (UID, 0, "new")]


def test_two_bundles_with_pods_of_one_name_keep_their_own_lines(tmp_path, archive):
    bundles = [as_tar(tmp_path / uid, troubleshoot(pod(uid), {"app": uid})) for uid in ("a", "b")]
    run_import(archive, *bundles)
    assert sorted(lines_of(archive, "uid")) == [("a", "a"), ("b", "b")]


def test_a_later_copy_adds_what_is_new_and_never_drops_a_different_line(
    tmp_path, archive, monkeypatch
):
    monkeypatch.setattr(text_logs, "LINES_PER_BATCH", 2)
    for log in ("tick\na\nb\nlo", "tick\na\nb\nloss\nc\n", "tick\nd\n"):
        run_import(archive, as_folder(tmp_path / "in", troubleshoot(pod(), {"app": log})))
    assert lines_of(archive) == ["tick", "a", "b", "lo", "loss", "c", "tick", "d"]


@pytest.mark.parametrize(
    "files",
    [
        {"dump": as_json(listed(pod())) + marked("Request log error: the node is down\n")},
        troubleshoot(pod(), {"app-logs-errors": "the node is down"}),
        must_gather(pod(), current="unable to retrieve container logs for cri-o://node is down"),
    ],
)
def test_a_collectors_error_is_reported_and_is_no_log_line(tmp_path, archive, files):
    (note,) = run_import(archive, as_folder(tmp_path / "in", files)).notes
    assert "no log was saved" in note
    assert "node is down" in note
    assert lines_of(archive) == []


def test_printed_markers_are_lines_and_a_cut_dump_is_reported(tmp_path, archive):
    printed = marked("x\n", "other")
    dump = as_json(listed(pod())) + marked(printed).rpartition("==== END")[0]
    (error,) = run_import(archive, as_folder(tmp_path / "in", {"dump": dump})).errors
    assert "cut short in the log of container app" in error
    assert lines_of(archive, "container") == [("app", line) for line in printed.splitlines()]


def test_a_namespace_filter_applies_to_a_bundles_logs(tmp_path, archive):
    run_import(archive, as_folder(tmp_path / "in", BUNDLES["dump-json"]), namespace=("other",))
    assert records(archive) == []


def test_members_and_links_reach_nothing_outside(tmp_path, archive, monkeypatch):
    private = as_folder(tmp_path, {"private": "hunter2\n"}) / "private"
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    links = [tarfile.TarInfo(f"{SUPPORT}/pods/logs/shop/till/{name}.log") for name in "ab"]
    for link, kind in zip(links, (tarfile.SYMTYPE, tarfile.LNKTYPE), strict=True):
        link.type, link.linkname = kind, str(private)
    files = BUNDLES["troubleshoot"] | {"../../escaped": "x", str(private): "overwritten"}
    folder = as_folder(tmp_path / "in", BUNDLES["troubleshoot"])
    (folder / links[0].name).symlink_to(private)
    bundles = as_tar(tmp_path / "in.tgz", files, *links), as_zip(tmp_path / "in.zip", files)
    run_import(archive, *bundles, folder)
    assert lines_of(archive) == LINES
    assert private.read_text() == "hunter2\n"
    assert [*tmp_path.rglob("escaped"), *temporary.iterdir()] == []


ZEROS = bytes(3 << 20)


@pytest.mark.parametrize(
    "pack",
    [
        lambda path: as_tar(path, BUNDLES["troubleshoot"] | {"zeros": ZEROS}),
        lambda path: as_zip(path, BUNDLES["troubleshoot"] | {"zeros": ZEROS}),
        lambda path: as_zip(path, {f"{n}.gz": gzip.compress(ZEROS[: 1 << 19]) for n in range(6)}),
        lambda path: as_tar(path, dict.fromkeys(map(str, range(600)), "")),
        lambda path: as_tar(path, {"n" * len(ZEROS): ""}),
        lambda path: as_folder(path, {"log.gz": gzip.compress(ZEROS)}),
    ],
    ids=["tar", "zip", "nested", "many", "header", "gzip"],
)
def test_expansion_past_the_limit_is_refused_whole(tmp_path, archive, monkeypatch, pack):
    monkeypatch.setattr(packed_files, "ALWAYS_ALLOWED_BYTES", 1 << 20)
    (error,) = run_import(archive, pack(tmp_path / "in")).errors
    assert "expands past the limit of" in error
    assert records(archive) == []


def test_a_tar_file_that_was_cut_short_gives_what_it_has(tmp_path, archive):
    noise = "".join(str(n**7) for n in range(20_000))
    bundle = as_tar(tmp_path / "in.tgz", BUNDLES["troubleshoot"] | {"last": noise})
    bundle.write_bytes(bundle.read_bytes()[:-1000])
    (error,) = run_import(archive, bundle).errors
    assert "in.tgz: cannot be unpacked to its end" in error
    assert lines_of(archive) == LINES


@pytest.mark.parametrize("kind", ["dump-folder", "troubleshoot"])
def test_the_binary_files_that_macos_adds_are_no_error(tmp_path, archive, kind):
    added = {".DS_Store": b"\0\0\0\1Bud1\0\0", "shop/._pods.yaml": b"\0\5\x16\7\0\2\0\0Mac"}
    assert run_import(archive, as_zip(tmp_path / "in.zip", BUNDLES[kind] | added)).errors == []
    assert lines_of(archive) == LINES


@pytest.mark.parametrize(("encoding", "end"), [("cp1252", b""), ("utf-16", b"\0")])
def test_an_encoding_that_cannot_be_read_is_named_as_the_cause(tmp_path, archive, encoding, end):
    data = json.dumps(listed(pod()) | {"note": "café"}, ensure_ascii=False).encode(encoding) + end
    (error,) = run_import(archive, as_folder(tmp_path, {"pods": data}) / "pods").errors
    assert "save it as UTF-8" in error


@pytest.mark.parametrize("kind", ["dump-json", "dump-yaml", "must-gather"])
def test_cr_alone_ends_the_lines_of_a_file_with_no_lf(tmp_path, archive, kind):
    files = {
        name: data.replace("\r", " ").replace("\n", "\r") for name, data in BUNDLES[kind].items()
    }
    assert run_import(archive, as_folder(tmp_path / "in", files)).errors == []
    assert lines_of(archive) == [line.replace("\r", " ") for line in LINES]


def test_fences_comments_and_an_editors_blank_lines_change_nothing(tmp_path, archive):
    files = must_gather(pod(), current=stamped(LINES) + "\n  \n")
    files = {name: data for name, data in files.items() if name.endswith("current.log")}
    files["pasted"] = f"// from the ticket\n```json\n{as_json(listed(pod()))}```\n"
    assert run_import(archive, as_folder(tmp_path / "in", files)).errors == []
    assert lines_of(archive, "uid") == [(UID, line) for line in LINES]


def test_a_warning_among_a_dumps_lists_is_reported_and_costs_none_of_them(tmp_path, archive):
    dump = as_json(listed()) + "Warning: v1 is deprecated\n" + BUNDLES["dump-json"]["dump.txt"]
    (error,) = run_import(archive, as_folder(tmp_path / "in", {"dump": dump})).errors
    assert "dump:6: not valid JSON" in error
    assert lines_of(archive, "uid") == [(UID, line) for line in LINES]


def test_times_with_an_offset_or_fewer_digits_and_a_line_with_none(tmp_path, archive):
    log = "2026-01-01T01:01:05.5+01:00 one\ntwo\n2026-01-01T00:01:06Z three\n"
    run_import(archive, as_folder(tmp_path / "in", must_gather(pod(), current=log)))
    assert lines_of(archive, "time", "fields") == [
        ("2026-01-01T00:01:05.500000000Z", None, "one"),
        ("2026-01-01T00:01:05.500000000Z", {"time_estimated": True}, "two"),
        ("2026-01-01T00:01:06.000000000Z", None, "three"),
    ]


def test_a_pod_with_no_name_is_refused(tmp_path, archive):
    nameless = pod() | {"metadata": {"uid": UID, "namespace": "shop"}}
    (error,) = run_import(archive, as_folder(tmp_path / "in", {"p": as_json(nameless)})).errors
    assert "has no metadata.name" in error


def test_why_answers_from_a_bundle_and_leaves_nothing_behind(tmp_path):
    as_tar(tmp_path / "my bundle.tgz", BUNDLES["troubleshoot"])
    (temporary := tmp_path / "tmp").mkdir()

    def run(*words, **options):
        env = {"TMPDIR": str(temporary)}
        return afterpod(*words, "--from", "my bundle.tgz", cwd=tmp_path, env=env, **options)

    answer = json.loads(run("why", "till", "-o", "json").stdout)
    assert answer["cause"] == "error"
    assert answer["command"] == "afterpod logs till -n shop --from 'my bundle.tgz'"
    assert run("logs", "till", "-n", "shop").stdout.endswith("café is closed\n")
    table = run("why").stdout
    assert "till" in table
    assert "1 failed: 1 error" in table
    missing = run("why", "other", check=False)
    assert missing.returncode == 1
    assert str(temporary) not in missing.stderr
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["my bundle.tgz", "tmp"]
    assert afterpod("why", check=False).returncode == 2
