"""Flags, variables, the config file, and what is said when they are wrong."""

import re

import pytest
from click.testing import CliRunner

from afterpod.archive.layout import WRITER_NAME
from afterpod.archive.write.writer_settings import writer_of_node
from afterpod.cli.main import VERBS
from afterpod.cli.main import afterpod as command_line
from afterpod.runtime import settings
from afterpod.transport.security import SecuritySettings
from support import ALIASES, REPO
from support.product import Daemon, afterpod, free_port, records
from support.replay import SCENARIOS
from support.sender import UID, Sender, pod_tag

WATCH = SCENARIOS / "oom-killed" / "watch.jsonl"


def test_a_flag_beats_a_variable_which_beats_the_config_file(tmp_path):
    config = tmp_path / "afterpod.yaml"
    config.write_text(
        f"archive: {tmp_path}/a\nwriter: w\ncluster: c\nnamespace: [oom-killed]\nmax-size: 1G\n"
    )
    env = {
        "AFTERPOD_CONFIG": str(config),
        "AFTERPOD_WRITER": "variable",
        "AFTERPOD_CLUSTER": "variable",
    }
    afterpod("import", "--cluster", "flag", WATCH, SCENARIOS / "success", env=env)
    assert [path.name[11:] for path in tmp_path.glob("a/[a-z]*/*")] == [
        "variable.0001.events.jsonl"
    ]
    assert {record["cluster"] for record in records(tmp_path / "a")} == {"flag"}


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ("max-sise: 1G", "no setting 'max-sise'; did you mean max-size?"),
        ("max-size: lots", "'lots' is not a size"),
        ("max-age: 30", "'30' is not a duration"),
        ("writer: Node.1", "lower-case letters"),
        ("listen: 24224", "neither HOST:PORT nor unix:PATH"),
        ("redact: ['(']", "not a regular expression"),
        ("- a list", "must map settings to values"),
        ("a: [", "not valid YAML"),
        ("max-size: 1G\nmax_size: 2G", "config:2: max_size is given twice"),
        ("retain:\n- namespace: a\n  max-age: 9d\n  max-age: 1d", "line 4: max-age is given twice"),
        ("redact:\n\t- a", "indent with spaces, not tabs"),
        ('redact: "\\d+"', "put text that has backslashes in single quotes"),
        ("redact: [0-9]+", "put text that begins with [ or { in single quotes"),
        ("writer: 'a\ncluster: b\n", "quoted scalar that begins on line 1"),
        ("cluster: caf\udce9", "save it as UTF-8"),
        ("archive: $HOME/archive", "variables are not expanded"),
        ("archive: ~no-such-user/archive", "no home folder"),
        pytest.param(f"max-size: {'9' * 5000}", "too large", id="digits"),
        pytest.param("redact: " + "[" * 5000, "nested too deeply", id="nesting"),
        pytest.param(ALIASES.replace("items", "redact"), "aliases expand", id="aliases"),
    ],
)
def test_a_bad_setting_is_a_usage_error_that_names_it(tmp_path, config, said):
    (tmp_path / "config").write_text(config, errors="surrogateescape")
    done = afterpod(
        "run", "--no-cluster", "--config", tmp_path / "config", check=False, cwd=tmp_path
    )
    assert done.returncode == 2
    assert said in done.stderr


def test_a_repeatable_key_may_be_repeated_and_a_tilde_is_the_home_folder(tmp_path):
    log = tmp_path / f"ns_p_{UID}" / "main" / "0.log"
    log.parent.mkdir(parents=True)
    log.write_text("2026-01-01T00:00:00.1Z stdout F P-12 C-34 D-56\n")
    config = "archive: ~/kept\nredact: P-[0-9]+\nwriter: w\nredact: ['C-[0-9]+']\n"
    (tmp_path / "c.yaml").write_text(config)
    env = {"HOME": str(tmp_path), "AFTERPOD_CONFIG": "~/c.yaml"}
    afterpod("import", log, env=env, cwd=log.parent)
    assert [line["message"] for line in records(tmp_path / "kept")] == [
        "[redacted] [redacted] D-56"
    ]


def test_no_way_to_give_a_setting_silently_drops_a_redaction(tmp_path):
    log, config = tmp_path / "train.log", tmp_path / "c.yaml"
    log.write_text("P-12 C-34 D-56 null\n")
    config.write_text("redact: P-[0-9]+\nredact: null\ncluster: null\n")
    args = ["import", str(log), f"--archive={tmp_path}/a", f"--config={config}", "--redact=D-56"]
    assert "one file" in CliRunner().invoke(command_line, [*args, "--config=other"]).output
    CliRunner().invoke(command_line, args, env={"AFTERPOD_REDACT": "C-34"}, catch_exceptions=False)
    (line,) = records(tmp_path / "a")
    assert (line["message"], line.get("cluster")) == ("[redacted] " * 3 + "null", None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["", "\n", " \t\r\n\r\n"])
def test_a_key_or_users_file_is_read_however_it_was_saved(tmp_path, encoding, ending):
    (tmp_path / "key").write_bytes(f"sésame ouvre{ending}".encode(encoding))
    (tmp_path / "users").write_bytes(f"a:b c \r\n#gone:x\r\nd:e:f{ending}".encode(encoding))
    security = SecuritySettings(shared_key_file=tmp_path / "key", users_file=tmp_path / "users")
    assert security.listening_key() == security.sending_key() == "sésame ouvre".encode()
    assert security.users() == {b"a": b"b c", b"d": b"e:f"}


def test_sizes_and_durations():
    assert list(map(settings.size, ["0", "1500", "2k", "1.5Mi", "1GB", "1GiB"])) == [
        0,
        1500,
        2000,
        3 << 19,
        10**9,
        1 << 30,
    ]
    assert list(map(settings.duration, ["0", "250ms", "1h30m", "2d"])) == [0, 0.25, 5400, 172800]


def test_every_node_gets_a_valid_writer_name_of_its_own():
    names = [writer_of_node(node) for node in ("gpu-1", "gpu.1", "main", "x" * 253, "x" * 252)]
    assert names[0] == "gpu-1"
    assert len({*names, "main"}) == 6
    assert all(map(WRITER_NAME.fullmatch, names))


def test_with_no_kubeconfig_it_says_so_in_one_line_and_archives_logs(tmp_path):
    port = free_port()
    with Daemon(tmp_path / "a", "--listen", f"127.0.0.1:{port}") as daemon, Sender(port) as sender:
        assert sender.deliver(pod_tag(), ["alone"])
    assert daemon.log.count("no kubeconfig found") == 1
    assert len(daemon.records(message="alone")) == 1


PLUGIN = """
current-context: c
contexts: [{name: c, context: {cluster: c, user: u}}]
clusters: [{name: c, cluster: {server: "https://127.0.0.1:1"}}]
users: [{name: u, user: {exec: {apiVersion: client.authentication.k8s.io/v1, command: absent}}}]
"""


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (None, "does not exist"),
        ("", "is empty"),
        ("users: [{token: hunter2", "not valid YAML"),
        ("just text", "the form of a kubeconfig"),
        (PLUGIN.replace("current-context: c", "current-context: gone"), "name gone"),
        (PLUGIN, "absent"),
    ],
    ids=["missing", "empty", "yaml", "text", "context", "plugin"],
)
def test_a_broken_kubeconfig_is_named(tmp_path, content, said):
    path = tmp_path / "kubeconfig"
    if content is not None:
        path.write_text(content)
    done = afterpod(
        "run", "--kubeconfig", path, "--listen", f"unix:{tmp_path}/s", check=False, cwd=tmp_path
    )
    assert done.returncode == 1
    assert str(path) in done.stderr
    assert said in done.stderr
    assert "hunter2" not in done.stderr


@pytest.mark.parametrize("verb", VERBS)
def test_every_verb_takes_the_common_flags_and_the_manual_has_all_of_its_own(verb):
    flags = set(
        re.findall(r"^  (?:-\w, )?(--[a-z-]+)", afterpod(verb, "--help").stdout, re.MULTILINE)
    )
    assert {"--archive", "--config"} <= flags
    # Each request to these names its own namespace and selector.
    scope = set() if verb in ("serve", "mcp") else {"--namespace", "--selector"}
    assert flags & {"--namespace", "--selector"} == scope
    manual = "".join(page.read_text() for page in (REPO / "docs").glob("*.md"))
    assert [flag for flag in flags - {"--help"} if flag not in manual] == []


@pytest.mark.parametrize(
    ("verb", "without_topic"),
    [
        (
            "run",
            "--archive --api-logs --node-logs --listen --namespace --context --max-age --max-size "
            "--notify-file",
        ),
        ("doctor", "--last --logs-in --notify-test --skip"),
        ("filter", "--format --emit-to --tag-prefix --wait-for-watch --archive"),
    ],
)
def test_help_lists_each_flag_once_under_its_topic(verb, without_topic):
    shown = CliRunner().invoke(command_line, [verb, "--help"]).output
    topics = {
        topic: re.findall(r"^  (?:-\w, )?(--[a-z-]+)", rows, re.MULTILINE)
        for topic, rows in re.findall(r"^(\w.*):\n((?:  .*\n)+)", shown, re.MULTILINE)
    }
    flags = [param.opts[0] for param in command_line.get_command(None, verb).params]
    listed = [flag for rows in topics.values() for flag in rows]
    assert sorted(listed) == sorted([*flags, "--help"])
    assert topics["Options"] == [*without_topic.split(), "--config", "--help"]
    assert "--kubeconfig" in topics["Cluster"]
    assert "--max-connections" in topics["Forward input"]
