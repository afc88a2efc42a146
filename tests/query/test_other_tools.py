"""The other tools of docs/recipes.md. Loopback servers stand in for Loki and the Collector."""

import json
import re

import duckdb
import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from afterpod.runtime import times
from support import REPO
from support.api_server import http_server
from support.fluent import Fluent, needs, shipped
from support.product import eventually, free_port, records
from support.roles import emitter, import_scenarios
from support.scenes import compress

PAGE = (REPO / "docs" / "recipes.md").read_text()


@pytest.fixture
def archive(tmp_path):
    import_scenarios(tmp_path / "archive", "job-backoff")
    compress(tmp_path / "archive")
    import_scenarios(tmp_path / "archive", "oom-killed")
    return tmp_path / "archive"


def test_duckdb_reads_plain_and_compressed_files_together(archive, monkeypatch):
    assert {path.suffix for path in archive.glob("*/*.logs.*")} == {".gz", ".jsonl"}
    monkeypatch.chdir(archive)
    queries = re.findall(r"```sql\n(.*?)```", PAGE, re.DOTALL)
    endings, last_lines = (duckdb.connect().sql(query).fetchall() for query in queries)
    assert endings == [("job-backoff", "error", 1), ("oom-killed", "oom-killed", 1)]
    assert [line for *_, line in last_lines] == [*["RuntimeError: test"] * 3, "loading dataset"]


@needs("fluent-bit")
def test_fluent_bit_sends_each_outcome_to_loki_and_to_a_collector(archive, tmp_path):
    outcomes = {(times.from_text(r["time"]), r["cause"]) for r in records(archive, kind="outcome")}
    port = free_port()
    with http_server(lambda _: (200, None)) as loki, http_server(lambda _: (200, None)) as otel:
        ports = {"3100": loki.url.rpartition(":")[2], "4318": otel.url.rpartition(":")[2]}
        config = shipped("fluent-bit/endings.conf", {"24224": "PORT"})
        config = re.sub(r"\b(3100|4318)\b", lambda match: ports[match[1]], config)
        config = config.replace("PORT", str(port)).replace("/var/log/", f"{tmp_path}/")
        with (
            Fluent("fluent-bit", config, tmp_path),
            emitter(archive, f"127.0.0.1:{port}", "--emit-kinds", "outcome,stuck"),
        ):
            eventually(lambda: len(loki.requests) == len(otel.requests) == len(outcomes) == 2)
    streams = [stream for sent in loki.requests for stream in json.loads(sent.body)["streams"]]
    assert {"job": "afterpod", "kind": "outcome", "namespace": "oom-killed"} in [
        stream["stream"] for stream in streams
    ]
    entries = [entry for stream in streams for entry in stream["values"]]
    assert {(int(time), json.loads(line)["cause"]) for time, line in entries} == outcomes
    logs = [
        log
        for sent in otel.requests
        for resource in ExportLogsServiceRequest.FromString(sent.body).resource_logs
        for scope in resource.scope_logs
        for log in scope.log_records
    ]
    assert {
        (log.time_unix_nano, pair.value.string_value)
        for log in logs
        for pair in log.attributes
        if pair.key == "cause"
    } == outcomes
    assert {log.body.string_value for log in logs} == {
        record["message"] for record in records(archive, kind="outcome")
    }
