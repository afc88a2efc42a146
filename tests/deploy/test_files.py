"""The alert rules, the systemd unit and the images' pins."""

import configparser
import re
import sys
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from prometheus_client import REGISTRY

import afterpod.runtime.metrics  # noqa: F401
from support import REPO
from support.deploy import CHART, program, run


def test_the_alerts_fire_when_they_should():
    done = run(program("promtool"), "test", "rules", Path(__file__).with_name("alerts.test.yaml"))
    assert "SUCCESS" in done.stdout


def test_the_alerts_name_metrics_that_exist():
    served = {m.name + "_total" * (m.type == "counter") for m in REGISTRY.collect()}
    named = set(re.findall(r"afterpod_\w+", (CHART / "files" / "alerts.yaml").read_text()))
    assert named
    assert named <= served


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
