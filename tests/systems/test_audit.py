"""The audit log, by import and over Forward."""

import json
import socket

import msgpack
import pytest

from afterpod.history.private_values import without_private_values
from support import REPO
from support.fluent import Fluent, needs, shipped
from support.product import Daemon, afterpod, eventually, free_port, records

RECORDINGS = REPO / "tests" / "recordings" / "cluster"
REFUSAL = json.loads((RECORDINGS / "invalid-podspec" / "audit.jsonl").read_text())
SAID = 'Pod "train" is invalid: spec.containers[0].volumeMounts[0].name: Not found: "test"'
BODY = {"spec": {"containers": [{"env": [{"name": "KEY", "value": "hunter2"}]}]}}


def request(audit_id, verb, code, user="ana", time=None, **target):
    return {
        **REFUSAL,
        "auditID": audit_id,
        "verb": verb,
        "user": {"username": user},
        "objectRef": {**REFUSAL["objectRef"], **target},
        "responseStatus": {"code": code},
        "requestReceivedTimestamp": time or REFUSAL["requestReceivedTimestamp"],
    }


def imported(tmp_path, events, *more, **options):
    path = tmp_path / "audit.log"
    path.write_text("".join(f"{json.dumps(event)}\n" for event in events))
    done = afterpod("import", "--archive", tmp_path / "archive", path, *more, **options)
    return done, records(tmp_path / "archive", kind="audit")


def test_a_refusal_is_kept_once_and_without_its_body(tmp_path):
    received = {**REFUSAL, "stage": "RequestReceived", "responseStatus": None}
    events = [received, {**REFUSAL, "requestObject": BODY, "responseObject": BODY}, REFUSAL]
    imported(tmp_path, events)
    done, [record] = imported(tmp_path, events)

    assert "nothing new" in done.stdout
    expected = {"pod": "train", "verb": "create", "code": 422, "user": "admin", "message": SAID}
    assert expected.items() <= record.items()
    files = [path for path in (tmp_path / "archive").rglob("*") if path.is_file()]
    assert not any(b"hunter2" in path.read_bytes() for path in files)


def test_only_refusals_and_deletions_are_kept(tmp_path):
    _, found = imported(
        tmp_path,
        [
            request("created", "create", 201),
            request("read", "get", 404),
            request("missed", "delete", 404),
            request("kubelet", "delete", 200, user="system:node:a"),
            request("secret", "create", 422, resource="secrets"),
            request("exec", "create", 403, subresource="exec"),
            request("protected", "create", 429, subresource="eviction"),
            request("volcano", "create", 422, resource="jobs", apiGroup="batch.volcano.sh"),
            {**request("dry", "create", 422), "requestURI": "/api/v1/x/pods?dryRun=All"},
            request("deleted", "delete", 200),
            request("drained", "create", 201, subresource="eviction"),
            request("swept", "deletecollection", 200, name=""),
            request("job", "create", 422, resource="jobs", apiGroup="batch"),
        ],
    )
    assert [(r["audit_id"], r["verb"], r.get("pod"), r.get("workload")) for r in found] == [
        ("deleted", "delete", "train", None),
        ("drained", "delete", "train", None),
        ("swept", "deletecollection", None, None),
        ("job", "create", None, "job/train"),
    ]


def test_a_generated_name_is_taken_only_from_a_reply_about_the_pod(tmp_path):
    events = [
        {
            **request(kind, "create", code, name=""),
            "responseStatus": {"code": code, "details": {"kind": kind, "name": "ml"}},
        }
        for kind, code in (("Pod", 422), ("pods", 403), ("namespaces", 404))
    ]
    _, found = imported(tmp_path, events)
    assert [record.get("pod") for record in found] == ["ml", "ml", None]


def test_a_deletion_gets_a_uid_only_if_the_watch_saw_it_then(tmp_path):
    watch = RECORDINGS / "delete-graceful" / "watch.jsonl"
    afterpod("import", "--archive", tmp_path / "archive", watch)
    [*_, pod] = records(tmp_path / "archive", kind="pod")
    times = {"then": pod["deletion_time"], "later": "2099-01-01T00:00:00Z"}
    events = [
        request(k, "delete", 200, time=v, namespace=pod["namespace"]) for k, v in times.items()
    ]
    _, found = imported(tmp_path, events)
    assert {r["audit_id"]: r.get("uid") for r in found} == {"then": pod["uid"], "later": None}


def test_a_bad_event_is_named_and_the_rest_imported(tmp_path):
    done, found = imported(tmp_path, [{**REFUSAL, "verb": 7}, REFUSAL], check=False)
    assert done.returncode == 1
    assert "audit.log:1: not a valid audit event" in done.stderr
    assert len(found) == 1


@pytest.mark.parametrize(
    ("said", "kept"),
    [
        (SAID, SAID),
        (
            r'[spec.containers[0].env[1].name: Invalid value: "K=\"a: b\", c": must not, '
            r'spec.containers[0].name: Invalid value: "Main": lower case]',
            "[spec.containers[0].env[1].name: Invalid value: [redacted]: must not, "
            'spec.containers[0].name: Invalid value: "Main": lower case]',
        ),
        (
            'spec.containers: Invalid value: []core.Container{{Env:"a}: b", N:1}}: too many',
            "spec.containers: Invalid value: [redacted]: too many",
        ),
        (
            'spec.template: Invalid value: {"env":[{"name":"K","val',
            "spec.template: Invalid value: [redacted]",
        ),
        (
            'expects " or n, error found in #10 byte of ...|"value":12345}]|...',
            'expects " or n',
        ),
        (
            'webhook denied {"name":"K","value":"hunter2"}',
            'webhook denied {"name":"K","value":[redacted]}',
        ),
    ],
)
def test_private_values_are_taken_out_of_a_refusal(said, kept):
    assert without_private_values(said) == kept


def test_forward_takes_keys_lines_and_lists_and_counts_the_rest(tmp_path):
    port = free_port()
    contents = [
        {**REFUSAL, "requestObject": BODY},
        {"log": json.dumps(BODY)[5:]},
        {"log": json.dumps(request("line", "delete", 200))},
        {"kind": "EventList", "items": [7, request("listed", "delete", 200)]},
    ]
    entries = [[1, content] for content in contents] + ["no entry"]
    with (
        Daemon(tmp_path / "archive", "--no-cluster", "--listen", f"127.0.0.1:{port}") as daemon,
        socket.create_connection(("127.0.0.1", port), timeout=60) as connection,
    ):
        connection.sendall(msgpack.packb(["kube-audit", entries, {"chunk": "one"}]))
        assert msgpack.unpackb(connection.recv(100)) == {"ack": "one"}
    assert [r["audit_id"] for r in daemon.records()] == [REFUSAL["auditID"], "line", "listed"]
    assert "not an audit event" in daemon.log
    assert "hunter2" not in daemon.log


@pytest.mark.parametrize(
    "program", [pytest.param(name, marks=needs(name)) for name in ("fluent-bit", "fluentd")]
)
def test_the_shipped_stanza_delivers_a_refusal(tmp_path, program):
    port = free_port()
    config = shipped(f"{program}/output.conf") + shipped(f"{program}/audit.conf")
    config = config.replace("/var/log", str(tmp_path)).replace("24224", str(port))
    (tmp_path / "kubernetes").mkdir()
    (tmp_path / "kubernetes" / "audit.log").write_text(json.dumps(REFUSAL) + "\n")
    with (
        Daemon(tmp_path / "archive", "--no-cluster", "--listen", f"127.0.0.1:{port}") as daemon,
        Fluent(program, config, tmp_path),
    ):
        assert [r["message"] for r in eventually(daemon.records, 60)] == [SAID]


def test_the_recorded_invalid_spec_gives_its_cause(tmp_path):
    afterpod("import", "--archive", tmp_path, RECORDINGS / "invalid-podspec" / "audit.jsonl")
    answer = json.loads(afterpod("why", "pod/train", "--archive", tmp_path, "-o", "json").stdout)
    assert (answer["cause"], answer["message"]) == ("never-created", SAID)
