"""`wait` and `logs -f` outlast a server that stops and comes back."""

import subprocess
from itertools import chain, repeat
from urllib.parse import urlsplit

from click.testing import CliRunner

from afterpod.cli.main import afterpod
from afterpod.remote import resumption
from support.api_server import http_server
from support.product import AFTERPOD, environment
from support.scenes import Scene
from support.serving import served


def start(server, *words):
    variables = environment(AFTERPOD_TOKEN="token-of-admin", AFTERPOD_SERVER=server.url)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*AFTERPOD, *words], env=variables, text=True, **pipes)


def test_both_continue_where_they_were_after_a_restart(tmp_path):
    with Scene(tmp_path / "archive") as scene:
        job = scene.job()
        pod = job.pod("a").start().prints("one", "two", at=5, step=0)
        scene.event(job.reference, "SuccessfulCreate", "Created pod: a", 1)
        scene.commit()
        with served(tmp_path, scene.root) as server:
            logs = start(server, "logs", "job/train", "-f", "--no-prefix")
            wait = start(server, "wait", "job/train", "--timeout", "100s")
            assert [logs.stdout.readline() for _ in range(2)] == ["one\n", "two\n"]
            assert "Created pod: a" in wait.stdout.readline()
        try:
            pod.prints("three", at=5).prints("late", at=2).exit(0)
            job.report("Complete", 11)
            scene.commit()
            with served(tmp_path, scene.root, f"--listen={urlsplit(server.url).netloc}"):
                assert [logs.stdout.readline() for _ in range(2)] == ["late\n", "three\n"]
                printed, said = wait.communicate()
        finally:
            logs.terminate()
            wait.terminate()
    assert logs.communicate()[0] == ""
    assert (wait.returncode, "reconnecting" in said) == (0, True)
    assert printed.startswith("\n")  # the answer, and no Event again


def test_only_wait_sits_out_a_restart_that_began_before_it():
    restarting = 503, {"reason": "Restarting", "message": "it is restarting"}
    result = b'{"item":{"events":[],"result":{"reason":"timeout","report":null,"detail":"late"}}}'
    answers = iter([*[restarting] * 3, (200, b'{"value":null}\n%s\n{"end":true}\n' % result)])
    with http_server(lambda _: next(answers)) as server:
        for verb, code in (("why", 1), ("wait", 124)):
            words = [verb, "job/train", "--server", server.url]
            done = CliRunner().invoke(afterpod, words, env={"AFTERPOD_TOKEN": "t"})
            assert done.exit_code == code, done.output
    assert len(server.requests) == 4


def test_wait_exits_with_3_if_the_server_stays_away(monkeypatch):
    monkeypatch.setattr(resumption, "RECONNECT_SECONDS", 0.1)
    answers = chain([(200, b'{"value":null}\n')], repeat((503, {"message": "it is restarting"})))
    with http_server(lambda _: next(answers)) as server:
        words = ["wait", "job/train", "--server", server.url]
        done = CliRunner().invoke(afterpod, words, env={"AFTERPOD_TOKEN": "t"})
    assert done.exit_code == 3
    assert "could not reconnect in 0s: it is restarting" in done.stderr
