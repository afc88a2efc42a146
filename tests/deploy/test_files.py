"""The alert rules, the dashboard, the systemd unit and the images' pins."""

import configparser
import json
import re
import sys
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from prometheus_client import REGISTRY

import afterpod.pipeline  # noqa: F401
from support import REPO
from support.deploy import CHART, program, rendered, run


def test_the_alerts_fire_when_they_should():
    done = run(program("promtool"), "test", "rules", Path(__file__).with_name("alerts.test.yaml"))
    assert "SUCCESS" in done.stdout


def test_the_alerts_name_metrics_that_exist():
    served = {m.name + "_total" * (m.type == "counter") for m in REGISTRY.collect()}
    named = set(re.findall(r"afterpod_\w+", (CHART / "files" / "alerts.yaml").read_text()))
    assert named
    assert named <= served


def test_the_dashboards_queries_give_the_right_figures_from_the_real_metrics(tmp_path):
    (chart_map,) = (
        each
        for each in rendered({"metrics": {"dashboard": True}})
        if each["metadata"]["labels"].get("grafana_dashboard")
    )
    panels = json.loads(chart_map["data"]["afterpod.json"])["panels"]
    # Two hours of samples, of which the second is shown. Each series but one begins in it.
    runs, lost = "afterpod_finished_workloads_total", "afterpod_lost_gpu_seconds_total"
    late = "_x90 {}x30".format
    samples = [
        (runs, ["ml", "succeeded", "", ""], "7x90 10x30"),
        (runs, ["ml", "node-lost", "cluster", "true"], late(1)),
        (runs, ["ml", "error", "workload", "false"], late(2)),
        (runs, ["ml", "deleted", "cancelled", ""], late(4)),
        (lost, ["ml", "cluster"], late(7200)),
        ("afterpod_failing", ["space"], late(1)),
        ("afterpod_drops_total", ["too-large"], late(5)),
        ("afterpod_watch_age_seconds", ["pods"], late(9)),
        ("afterpod_records_total", ["logs"], "0+120x120"),
        ("afterpod_disk_free_bytes", [], late(500)),
        ("afterpod_retention_ratio", [], late(0.5)),
    ]
    wanted = {
        "Runs": {"": 10},
        "Failed runs": {"": 3},
        "Failed because of the cluster": {"": 1},
        "GPU hours lost": {"": 2},
        "Runs by cause": {"succeeded": 3, "node-lost": 1, "error": 2, "deleted": 4},
        "Failed runs by blame": {"cluster": 1, "workload": 2},
        "GPU hours lost, by blame": {"cluster": 2},
        "GPU hours lost, by namespace": {"ml": 2},
        "Parts of afterpod that are failing": {"space": 1},
        "Drops": {"too-large": 5},
        "Silence of each watch": {"pods": 9},
        "Records archived": {"logs": 2},
        "Least free disk space": {"": 500},
        "Share of max-age that logs last": {"": 0.5},
    }

    def labels(names, values):
        pairs = (f'{name}="{value}"' for name, value in zip(names, values, strict=True) if value)
        return f"{{{','.join(pairs)}}}"

    def check(panel):
        (target,) = panel["targets"]
        query = re.sub(r"\$__\w+", "1h", re.sub(r"\$[a-z]+", ".*", target["expr"]))
        legend = target.get("legendFormat", "").strip("{}")
        figures = wanted[panel["title"]].items()
        expected = [{"labels": labels([legend], [key]), "value": value} for key, value in figures]
        return {"expr": f"round({query}, 0.5)", "eval_time": "2h", "exp_samples": expected}

    series = [
        {
            "series": name + labels(REGISTRY._names_to_collectors[name]._labelnames, keys),
            "values": v,
        }
        for name, keys, v in samples
    ]
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [*map(check, panels)]}
    (tmp_path / "test.json").write_text(json.dumps({"tests": [test]}))
    assert "SUCCESS" in run(program("promtool"), "test", "rules", tmp_path / "test.json").stdout


def test_systemd_finds_no_fault_in_the_unit(tmp_path):
    text = (REPO / "conf" / "afterpod.service").read_text()
    unit = tmp_path / "afterpod.service"
    unit.write_text(text.replace("/opt/afterpod/bin/afterpod", sys.executable))
    done = run(program("systemd-analyze"), "verify", "--man=no", unit)
    assert unit.name not in done.stdout + done.stderr


def test_the_images_pin_every_dependency_within_its_range():
    lines = (REPO / "docker" / "requirements.txt").read_text().splitlines()
    pins = {
        canonicalize_name(pin.name): str(pin.specifier)
        for pin in (Requirement(line) for line in lines if not line.startswith("#"))
    }
    assert all(version.startswith("==") for version in pins.values())
    setup = configparser.ConfigParser()
    setup.read(REPO / "setup.cfg")
    for needed in map(Requirement, setup["options"]["install_requires"].strip().splitlines()):
        assert pins[canonicalize_name(needed.name)][2:] in needed.specifier
