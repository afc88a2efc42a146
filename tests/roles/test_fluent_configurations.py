"""Every configuration that reads log files keeps its place and its buffer across a restart."""

import re

import pytest
import yaml

from support import REPO
from support.fluent import Fluent, helm_overlay, needs, shipped
from support.node import Node
from support.product import eventually
from support.sender import Receiver

README = re.search(r"(?s)```ini\n(.*?)```", (REPO / "README.md").read_text())[1]
TAILING = {
    str(path.relative_to(REPO)): text
    for path in sorted((REPO / "conf").rglob("*"))
    if path.is_file() and re.search(r"(?im)(name:?|@type) +tail$", text := path.read_text())
} | {"README.md": README}
FLUENT_BIT_NEEDS = [
    r"db:? +\S+",
    r"storage\.type:? +filesystem",
    r"buffer_max_size:? +8MB",
    r"require_ack_response:? +(on|true)",
    r"retry_limit:? +no_limits",
]
FLUENTD_NEEDS = [r"pos_file \S+", r"(emit_unmatched_lines true|@type none)"]


@pytest.mark.parametrize("name", TAILING)
def test_it_has_the_settings_without_which_lines_repeat_or_are_lost(name):
    needed = FLUENTD_NEEDS if name.startswith("conf/fluentd/") else FLUENT_BIT_NEEDS
    assert [each for each in needed if not re.search(f"(?im)^ *{each}", TAILING[name])] == []


def classic_sections(text):
    sections = {}
    for line in map(str.strip, text.splitlines()):
        if line.startswith("["):
            section = sections[line.strip("[]").lower()] = {}
        elif line and not line.startswith("#"):
            key, value = line.split(None, 1)
            section[key.lower()] = "true" if value == "On" else value
    return sections


def test_fluent_bits_forms_have_the_same_settings():
    config = yaml.load(shipped("fluent-bit/output.yaml"), yaml.BaseLoader)
    [source], [output] = config["pipeline"]["inputs"], config["pipeline"]["outputs"]
    expected = classic_sections(shipped("fluent-bit/output.conf"))
    assert {"service": config["service"], "input": source, "output": output} == expected
    assert classic_sections(helm_overlay()) == expected
    assert classic_sections(README)["input"] == source


@needs("fluent-bit")
@pytest.mark.parametrize(
    "name", ["README.md", "conf/fluent-bit/output.conf", "conf/fluent-bit/output.yaml"]
)
def test_each_line_arrives_once_across_a_stop_and_a_crash_of_fluent_bit(name, tmp_path):
    run, receiver = Node(tmp_path).start(), Receiver(tmp_path / "archive")
    config = TAILING[name].replace("/var/log/", f"{tmp_path}/log/")
    config = config.replace("24224", str(receiver.port))
    suffix = ".yaml" if name.endswith(".yaml") else ".conf"
    with Fluent("fluent-bit", config, tmp_path, suffix=suffix) as fluent:
        with receiver:
            run.print("one")
            eventually(receiver.messages)
            fluent.stop()
            run.print("two")
            fluent.start()
            eventually(lambda: "two" in receiver.messages())
        run.print("buffered")
        eventually(lambda: "retry in" in fluent.log)
        fluent.kill()
        run.print("last")
        with receiver:
            fluent.start()
            eventually(lambda: {"buffered", "last"} <= set(receiver.messages()))
    assert sorted(receiver.messages()) == ["buffered", "last", "one", "two"]
