"""Runs each command of the manual that needs no cluster, on an archive with the pods that it names.

Only placeholders, addresses and absolute paths are replaced. A query of `kubectl afterpod` runs on
the local archive here, and tests/deploy/ runs the plugin on a cluster.
"""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import tarfile

import pytest
from click.testing import CliRunner

from afterpod.cli.kubectl import QUERY_VERBS
from afterpod.cli.main import VERBS, afterpod
from afterpod.records import Spec
from afterpod.runtime import times
from support.api_server import http_server, write_kubeconfig
from support.credentials import make_certificate
from support.manual import BLOCK, COMMAND, PAGES, snippets, words_of
from support.product import AFTERPOD, environment, eventually, free_port
from support.replay import SCENARIOS
from support.scenes import Scene, compress, program
from support.serving import Reviews

SNIPPETS = [snippet for _, page in sorted(PAGES.items()) for snippet in snippets(page)]
LINES = [line for snippet in SNIPPETS for line in snippet.splitlines()]
PLACEHOLDERS = {"POD": "train-a", "NAMESPACE": "ml", "PATTERN": "CUDA", "DIR": "archive"}
PLACEHOLDERS |= {"FILE": "token", "URL": "https://HOST", "$TOKEN": "token-of-admin"}
# tests/cluster/ and tests/deploy/ have these.
NEEDS_A_CLUSTER = re.compile(r"--api-logs|kubectl afterpod (ui|doctor)|afterpod ui --context")


def examples(*verbs):
    """Each line with a command of these verbs, and that command. A bare `why` is no example."""
    return {
        found[0]: line
        for line in LINES
        for found in re.finditer(COMMAND.pattern.replace("(.*)", "([^&]*)"), line)
        if (words := words_of(found[1]))[0] in verbs
        and not NEEDS_A_CLUSTER.search(line)
        and (words[1:] or words[0] in ("usage", "verify") or "#" in line)
    }


ONE_TIME = examples(*set(VERBS) - {"run", "filter", "ui", "serve", "mcp", "demo"})
LASTING = examples("run", "filter", "ui")
[SERVE] = examples("serve").values()


def failed_job(scene, name, **options):
    job = scene.job(name, **options)
    pod = job.pod(f"{name}-a", node="gpu-7").start()
    names = {"namespace": pod.namespace, "pod": pod.name, "uid": pod.uid, "cluster": scene.cluster}
    scene.add(Spec(time=scene.time(0), message="kept", manifest={"kind": "Pod"}, **names))
    pod.prints("RuntimeError: CUDA out of memory").exit(1).seal(1)
    pod.event("Unhealthy", "Readiness probe failed", 5, "Warning")
    job.report("Failed", 11, "BackoffLimitExceeded")


@pytest.fixture(scope="module")
def staged(tmp_path_factory):
    """A folder with the archive and the files that the examples name."""
    folder, an_hour_ago = tmp_path_factory.mktemp("manual"), times.shifted(times.now(), -3600)
    with Scene(folder / "archive", cluster="gke", start=an_hour_ago) as scene:
        scene.reader_started()
        failed_job(scene, "train", labels={"app": "sweep", "team": "vision"})
        failed_job(scene, "test", namespace="pr-123")
        scene.job("train", -100 * 86400, namespace="team-a").pod("old", -100 * 86400)
    compress(folder / "archive")
    with tarfile.open(folder / "support-bundle.tar.gz", "w:gz") as bundle:
        bundle.add(SCENARIOS / "job-backoff", "support-bundle")
    shutil.copy(SCENARIOS / "invalid-podspec" / "audit.jsonl", folder / "audit.log")
    make_certificate(folder, "ca")
    make_certificate(folder, "tls", "ca")
    [config] = [code for found, code in BLOCK.findall(PAGES["settings.md"]) if found == "yaml"]
    files = {"afterpod.yaml": config, "run.yaml": "no-cluster: true", "key": "example-key"}
    files |= {"token": "token-of-admin", "train.log": "RuntimeError: CUDA out of memory\n"}
    for name, text in files.items():
        (folder / name).write_text(text)
    (folder / "var/log/pods").mkdir(parents=True)
    return folder


@pytest.fixture
def folder(staged, tmp_path):
    return shutil.copytree(staged, tmp_path / "copy")


def filled(line, server=None):
    """Fill in the placeholders, and keep every address and path within the test."""
    for name, value in PLACEHOLDERS.items():
        line = re.sub(rf"(?<![\w$]){re.escape(name)}\b", value, line)
    line = re.sub(r"[\w.]+:(24224|8443)\b", lambda _: f"127.0.0.1:{free_port()}", line)
    return re.sub(r" /(?=\w)", " ./", line).replace("https://HOST", server or "")


@contextlib.contextmanager
def running(line, folder, ready, **variables):
    """Starts a line in bash, and yields the match of `ready` in its output."""
    script = f'afterpod() {{ exec {shlex.join(AFTERPOD)} "$@"; }}; {line}'
    log = folder / f"{free_port()}.log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            ["bash", "-c", script],
            cwd=folder,
            env=environment(**variables),
            stdout=output,
            stderr=output,
        )
    try:
        eventually(lambda: re.search(ready, log.read_text()) or process.poll() is not None, 120)
        assert process.poll() is None, log.read_text()
        yield re.search(ready, log.read_text())
    finally:
        process.terminate()
        code = process.wait(60)
    assert (code, "Traceback" in log.read_text()) == (0, False), log.read_text()


@pytest.fixture(scope="module")
def server(staged, tmp_path_factory):
    """The manual's `serve`, with an imitation of the cluster's reviews."""
    folder = shutil.copytree(staged, tmp_path_factory.mktemp("served") / "copy")
    with http_server(Reviews().answer) as api:
        variables = {"KUBECONFIG": str(write_kubeconfig(folder / "kubeconfig", api.url))}
        variables["AFTERPOD_ALL_CLUSTERS"] = "true"
        with running(filled(SERVE), folder, r"serving on (\S+)", **variables) as found:
            yield found[1]


@pytest.mark.parametrize("command", ONE_TIME)
def test_a_command_succeeds_and_prints_something(command, folder, server, monkeypatch):
    words = words_of(COMMAND.search(filled(command, server))[1].replace("--context prod", ""))
    monkeypatch.chdir(folder)
    cleared = {name: None for name in os.environ if name.startswith("AFTERPOD_")}
    variables = cleared | {"AFTERPOD_MIN_FREE": "0", "AFTERPOD_NO_CLUSTER": "true"}
    with http_server(lambda _: (200, {})) as hook:
        (folder / "urls").write_text(f"webhook+{hook.url}/")
        done = CliRunner().invoke(afterpod, words, env=variables, catch_exceptions=False)
    is_told_of_a_failure = words[0] == "wait" and "archived" not in words
    assert done.exit_code == is_told_of_a_failure, done.output
    assert done.stdout.strip(), done.stderr
    assert "nothing" not in done.stdout or words[0] in QUERY_VERBS
    assert len(hook.requests) == ("--notify-test" in words)


@pytest.mark.parametrize("line", LASTING.values())
def test_a_command_that_keeps_running_starts_and_stops(line, folder, server):
    variables = {"NODE": "gpu-7", "AFTERPOD_SERVER_CA": "ca.crt", "AFTERPOD_NO_BROWSER": "true"}
    if "afterpod run" in line:
        variables["AFTERPOD_LISTEN"] = f"127.0.0.1:{free_port()}"  # in place of the default port
    with running(filled(line, server), folder, "afterpod: (ready|open that URL)", **variables):
        pass


@pytest.mark.parametrize(
    "line",
    [
        line
        for name, page in sorted(PAGES.items())
        for line in snippets(page)
        # tests/query/test_recipes.py checks what each recipe prints.
        if re.match(r"(curl|jq|z?grep) \S+ ", line) and name != "recipes.md"
    ],
)
def test_another_tool_finds_the_failed_pod(line, folder, server):
    program(line.split()[0])
    line = filled(line, server).replace('"follow":true', '"follow":false')
    done = subprocess.run(
        ["bash", "-c", line], cwd=folder, env=environment(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "CUDA out of memory" in done.stdout


def test_each_kind_of_example_is_found():
    verbs = {words_of(COMMAND.search(command)[1])[0] for command in ONE_TIME | LASTING}
    assert verbs >= {*QUERY_VERBS, "import", "purge", "doctor", "usage", "verify", "run", "ui"}
