"""Runs the manual's sessions on the demo's archive, and parses its other examples.

test_doc_commands.py runs the other commands. The recipes, the backup commands and the Python
examples have tests of their own.
"""

import re
import shlex
import subprocess

import pytest
import yaml

from afterpod.cli import kubectl_arguments
from afterpod.cli.main import VERBS
from afterpod.remote.api_format import QUERIES
from support import REPO
from support.manual import BLOCK, COMMAND, PAGES, snippets, words_of
from support.product import AFTERPOD, afterpod, environment
from support.scenes import program


def blocks(language):
    return [
        pytest.param(code.replace("\\\n", ""), id=name)
        for name, page in sorted(PAGES.items())
        for found, code in BLOCK.findall(page)
        if found == language
    ]


def parse(command):
    """Uses the parser of `kubectl afterpod`, which takes all of afterpod's flags."""
    words = words_of(command)
    assert words[0] in VERBS, command
    return kubectl_arguments.parse(words).values


@pytest.fixture
def named_files(tmp_path, monkeypatch):
    """The files that the examples name."""
    monkeypatch.chdir(tmp_path)
    for name in ("afterpod.yaml", "run.yaml", "audit.log", "train.log", "support-bundle.tar.gz"):
        (tmp_path / name).touch()
    [urls] = [code for _, code in BLOCK.findall(PAGES["notifications.md"]) if "slack://" in code]
    (tmp_path / "urls").write_text(urls)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    afterpod("demo", cwd=folder)
    return folder


@pytest.mark.parametrize("session", blocks("console"))
def test_a_session_prints_what_the_page_shows(demo, session):
    before, *steps = re.split(r"(?m)^\$ ", session)
    assert not before
    for step in steps:
        command, _, shown = step.partition("\n")
        if "jq " in command:
            program("jq")
        script = f'afterpod() {{ {shlex.join(AFTERPOD)} "$@"; }}; {command}'
        done = subprocess.run(
            ["sh", "-c", script], cwd=demo, env=environment(), capture_output=True, encoding="utf-8"
        )
        assert (done.returncode, done.stderr) == (0, ""), command
        # An ellipsis stands for the rest of a line or, on a line of its own, for several lines.
        pattern = re.sub(r"(?m)^…\\\n", r"(?:.*\\n)*", re.escape(shown)).replace("…", ".*")
        assert re.fullmatch(pattern, done.stdout), done.stdout


@pytest.mark.parametrize("name", sorted(PAGES))
def test_the_command_line_takes_each_command(named_files, name):
    for snippet in snippets(PAGES[name]):
        for command in COMMAND.findall(snippet):
            # A sentence can name a verb without its arguments.
            if command not in VERBS and "--help" not in command:
                assert parse(command)


@pytest.mark.parametrize("script", blocks("sh"))
def test_a_script_is_valid(script):
    subprocess.run(["bash", "-n", "-c", script], check=True)


@pytest.mark.parametrize("config", blocks("yaml"))
def test_run_takes_a_config_file(tmp_path, config):
    (tmp_path / "config.yaml").write_text(config)
    values = parse(f"run --config {tmp_path}/config.yaml")
    assert all(values[key.replace("-", "_")] for key in yaml.safe_load(config))


def test_the_chart_has_each_value():
    values = yaml.safe_load((REPO / "conf/chart/values.yaml").read_text())
    groups = "|".join(key for key, value in values.items() if isinstance(value, dict))
    text = "\n".join(snippet for page in PAGES.values() for snippet in snippets(page))
    paths = set(re.findall(rf"(?m)(?:^|,|--set )((?:{groups})\.[\w.]+)", text))
    assert "image.repository" in paths
    for path in paths:
        value = values
        for key in path.split("."):
            assert key in value or value == {}, path  # an empty map takes any key
            value = value.get(key, {})


def test_the_http_api_takes_the_documented_parameters():
    page = PAGES["http-api.md"]
    rows = re.findall(r"(?m)^\| `(\w+)`.*?\|(.*)\|$", page)
    assert {"why", "logs", "ls"} <= dict(rows).keys()
    for query, cell in rows:
        documented = re.findall(r"`(\w+)`", re.sub(r"\(.*?\)", "", cell))
        assert set(documented) == QUERIES[query].signature.parameters.keys() - {"scope"}, query
    example = dict(re.findall(r"--data-urlencode '(\w+)=(.*?)'", page))
    assert QUERIES["logs"].arguments(example)["options"].follow
