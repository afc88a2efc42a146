"""`--notify`, against a loopback webhook."""

import asyncio
import logging
import re
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import replace

import apprise
import pytest
from click.testing import CliRunner

from afterpod.archive.maintain import retention
from afterpod.cli.main import afterpod
from afterpod.outputs.driver import DeliveryError
from afterpod.outputs.notify import folding
from afterpod.outputs.notify.destinations import NotifySettings, destinations_of
from afterpod.outputs.notify.notices import trial_notice
from afterpod.outputs.notify.notify_output import NotifyOutput
from afterpod.query.service import QueryService
from afterpod.records import Outcome
from afterpod.runtime import metrics, times
from afterpod.runtime.errors import UsageError
from support.notified import TOKEN, failed_job, run_live, webhook
from support.product import environment
from support.scenes import Scene, training


@pytest.fixture
def hook(monkeypatch):
    monkeypatch.setattr(NotifyOutput, "retry_seconds", (0.05, 0.05))
    with webhook() as running:
        yield running


def titles(hook):
    return [message["title"] for message in hook.messages]


def then_one_more(scene, hook, name="last", **options):
    """A script that ends when a last failure is reported, and so all before it."""

    async def script(live):
        await live.caught_up()
        failed_job(scene, name, f"RuntimeError: {name} words", **options)
        await live.until(lambda: any(name in title for title in titles(hook)))
        await live.caught_up()

    return script


def test_only_failures_are_sent_once_and_a_restart_repeats_nothing(scene, hook):
    async def script(live):
        failed_job(scene, tries=3)
        scene.pod("fine").start().exit(0)
        scene.pod("stopped").start().delete(5).seal(0)
        await then_one_more(scene, hook)(live)

    run_live(scene, script, hook.url)
    run_live(scene, then_one_more(scene, hook, "later"), hook.url)
    assert titles(hook) == [f"job/{n} failed in ml: error" for n in ("train", "last", "later")]
    assert hook.messages[0]["message"].splitlines() == [
        "job/train in namespace ml: error, exit code 1",
        f"Ended at {scene.time(60)[:19]}Z, after 1m",
        "Pods: 3 error",
        "ValueError: bad shape",
        "pod train-0 failed first: container main exited with 1 after 9s",
        "More: afterpod why job/train -n ml",
    ]


def test_64_pods_send_one_message(scene, hook):
    async def script(live):
        training(scene)
        await live.until(lambda: hook.messages)
        await then_one_more(scene, hook)(live)

    run_live(scene, script, hook.url, late_lines=0, settle=0)
    assert titles(hook)[:-1] == ["pytorchjob/llm failed in ml: oom-killed"]


def test_history_is_not_replayed_when_it_is_turned_on_or_on_again(scene, hook):
    async def unheard(live):
        failed_job(scene, "unheard", f"KeyError: {len(hook.messages) * 'x'}")
        await live.caught_up()

    async def with_a_long_finished_job(live):
        start, scene.start = scene.start, times.shifted(times.now(), -3600)
        failed_job(scene, "listed")
        scene.start = start
        await then_one_more(scene, hook)(live)

    run_live(scene, unheard)
    run_live(scene, with_a_long_finished_job, hook.url)
    run_live(scene, unheard)
    run_live(scene, then_one_more(scene, hook, "again"), hook.url)
    assert titles(hook) == ["job/last failed in ml: error", "job/again failed in ml: error"]


def test_the_settings_choose_namespaces_states_and_whether_logs_are_quoted(scene, hook):
    async def script(live):
        failed_job(scene, "theirs", namespace="ci")
        pod = scene.pod("ours", namespace="team-a").start().prints("KeyError: private", at=9)
        pod.exit(1, message="private too").seal(1)
        scene.pod("fine", namespace="team-b").start().exit(0)
        await live.until(lambda: len(hook.messages) == 2 and len(other.messages) == 1)
        await then_one_more(scene, hook, namespace="team-a")(live)

    with webhook() as other:
        notify = {"notify_on": {"failed", "succeeded"}, "notify_no_logs": True}
        run_live(scene, script, f"team-*={hook.url}", f"ci={other.url}", notify=notify)
    assert titles(other) == ["job/theirs failed in ci: error"]
    assert sorted(titles(hook)[:-1]) == [
        "pod/fine succeeded in team-b",
        "pod/ours failed in team-a: error",
    ]
    assert "private" not in str(hook.messages)


def test_a_storm_is_counted_across_a_restart_and_no_log_text_is_saved(scene, hook, monkeypatch):
    async def storm(live):
        for n in range(30):
            failed_job(scene, f"sweep-{n}", f"ValueError: loss is NaN at step {n}")
        await then_one_more(scene, hook)(live)

    monkeypatch.setattr(folding, "WINDOW_SECONDS", (600,))
    run_live(scene, storm, hook.url)
    saved = repr(scene.writer.positions(""))
    assert "sweep-1" in saved
    assert "NaN" not in saved
    monkeypatch.setattr(folding, "WINDOW_SECONDS", (0.1,))
    run_live(scene, lambda live: live.until(lambda: len(hook.messages) == 3), hook.url)
    assert titles(hook)[2] == "29 more workloads failed in the same way"
    assert "and 24 more\nValueError: loss is NaN at step" in hook.messages[2]["message"]


def outcome(scene, **fields):
    moments = dict.fromkeys(("time", "started", "ended"), scene.time(0))
    defaults = {"namespace": "ml", "pod": "a", "cause": "error", "message": "", "pod_counts": {}}
    return Outcome(**moments | defaults | fields)


def test_a_message_names_no_pod_of_another_namespace(scene, hook):
    uid = "0a1b2c3d-1111-2222-3333-444455556666"
    message = f"pod a was preempted: Preempted by rivals/big-model (pod {uid}), for ml/ours"

    async def script(live):
        scene.add(outcome(scene, cause="preempted", message=message))
        await live.until(lambda: hook.messages)

    run_live(scene, script, f"ml={hook.url}")
    assert "Preempted by (hidden) (pod (hidden)), for ml/ours" in hook.messages[0]["message"]


def test_an_odd_record_or_a_failed_lookup_stops_no_message(scene, hook, monkeypatch):
    async def script(live):
        scene.add(outcome(scene, started="2026-01-01T00:00:00"), outcome(scene, ended="soon"))
        scene.add(*(outcome(scene, uid="u", diagnosis={"signature": "s"}) for _ in range(3)))
        await live.until(lambda: "2 more workloads failed in the same way" in titles(hook))

    monkeypatch.setattr(folding.Fold, "due", property(lambda fold: 0 if fold.causes else 1e12))
    monkeypatch.setattr(QueryService, "diagnosis", lambda *_: 1 / 0)
    run_live(scene, script, hook.url)


def test_a_summary_redacts_an_error_that_it_reads_from_the_log(scene):
    scene.writer.settings = replace(scene.writer.settings, redact=(re.compile("hunter2"),))
    pod = scene.pod().start().prints("ValueError: bad key hun", at=9, partial=True)
    pod.prints("ter2", at=9.1).exit(1)
    scene.commit()
    fold = folding.Fold("stuck", 0, 0, 0, False, {"error": 1}, [("ml", "pod/train")], pod.uid)
    with webhook() as hook:
        settings = NotifySettings((hook.url,))
        output = NotifyOutput(*destinations_of(settings), settings)
        output.start(scene.writer)
        asyncio.run(output.send(fold))
    assert "ValueError: bad key [redacted]" in hook.messages[0]["message"]


def test_an_exception_in_apprise_is_a_failure_to_send_without_its_text(hook, monkeypatch):
    def fail(*_):
        raise RuntimeError(TOKEN)

    [destination] = destinations_of(NotifySettings((hook.url,)))
    monkeypatch.setattr(apprise.Apprise, "notify", fail)
    with pytest.raises(DeliveryError) as error:
        destination.send(trial_notice())
    assert TOKEN not in str(error.value)
    assert error.value.__context__ is None


def messages_for(arrivals):
    """Folds failures, given as a second and a signature, and counts what each message reports."""
    folds, sent = folding.Folds("notify json", lambda _: {}), []
    common = {"time": "", "started": "", "ended": "", "message": "", "pod_counts": {}}
    for now, signature in [*arrivals, (10**6, None)]:
        while (due := folds.next_due()) is not None and due <= now:
            sent += [sum(fold.causes.values()) for fold in folds.take_due(due)]
        error = {"signature": signature}
        record = Outcome(namespace="ml", pod="a", cause="error", diagnosis=error, **common)
        sent += [1] if signature and folds.admit(record, now) else []
    assert sum(sent) == len(arrivals)
    return sent


@pytest.mark.parametrize("pause", [0, 0.5, 3, 20])
def test_200_like_failures_within_an_hour_give_five_messages_at_most(pause):
    assert len(messages_for([(n * pause, "same") for n in range(200)])) <= 5


def test_unlike_failures_are_folded_too_and_a_nightly_one_never_is():
    assert messages_for([(n / 10, str(n)) for n in range(200)]) == [1] * 10 + [190]
    assert messages_for([(n * 86400, "same") for n in range(5)]) == [1] * 5


def test_one_that_is_down_delays_no_other_shows_in_health_and_catches_up(scene, hook, caplog):
    async def script(live):
        await then_one_more(scene, other)(live)
        await live.until(lambda: len(metrics.problems) == 2)
        assert metrics.problems == {
            "notify json": "notify json: cannot send a message: the destination answered HTTP 503",
            "notify json #3": "notify json #3: cannot send a message: the destination cannot be "
            "reached, or refused it",
        }
        hook.status = 200
        await live.until(lambda: "notify json" not in metrics.problems)

    hook.status = 503
    caplog.set_level(logging.DEBUG, "apprise")
    with webhook() as other, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        refusing = f"json://127.0.0.1:{deaf.getsockname()[1]}/{TOKEN}"
        run_live(scene, script, hook.url, other.url, refusing)
    assert titles(hook) == titles(other) == ["job/last failed in ml: error"]
    assert TOKEN not in caplog.text
    stored = [path.read_bytes() for path in scene.root.rglob("*") if path.is_file()]
    assert not any(TOKEN.encode() in data or b"127.0.0.1" in data for data in stored)


def test_what_expires_unsent_leaves_a_gap_only_in_the_destinations_namespaces(scene, hook):
    async def script(live):
        failed_job(scene)
        await live.until(lambda: hook.requests)
        failed_job(scene, namespace="ci")
        await live.caught_up()

    hook.status = 500
    run_live(scene, script, f"ml={hook.url}")
    scene.writer.retention = type(scene.writer.retention)(max_age=1e-9, min_free=0)
    _, gaps = retention.prepare(scene.writer)
    assert [(gap.namespace, gap.reason) for gap in gaps] == [("ml", "unsent")]
    assert "`notify json for ml`" in gaps[0].message


@pytest.mark.parametrize(
    "entry",
    [
        TOKEN,
        f"{TOKEN}://127.0.0.1",
        f"json://[{TOKEN}",
        f"Team_A=json://127.0.0.1/{TOKEN}",
        f"'json://127.0.0.1/{TOKEN}'",
        f"json://127.0.0.1/{TOKEN}, json://127.0.0.1/b",
        f"ml=json://127.0.0.1/a ci=json://127.0.0.1/{TOKEN}",
        f"json://127.0.0.1/{TOKEN}  # ours",
    ],
)
def test_a_bad_entry_is_named_by_its_line_and_never_quoted(tmp_path, entry, capfd):
    (path := tmp_path / "urls").write_text(f"# ours\n{entry}\n")
    with pytest.raises(UsageError, match="line 2 of") as error:
        destinations_of(NotifySettings(notify_file=path))
    assert TOKEN.lower() not in (str(error.value) + str(capfd.readouterr())).lower()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_doctor_sends_a_test_message_to_each_line_of_the_file(tmp_path, hook, encoding):
    def doctor(*args):
        others = "cluster", "permissions", "archive", "disk", "holding", "process", "logs"
        skips = [f"--skip={name}" for name in others]
        return CliRunner().invoke(afterpod, ["doctor", "--no-cluster", *skips, *args])

    text = f"# all\r\n{hook.url} \r\n\r\nml = {hook.url}?a=b\r\n{hook.url}"
    (path := tmp_path / "urls").write_bytes(text.encode(encoding))
    assert (doctor(f"--notify-file={path}").exit_code, hook.messages) == (0, [])
    sent = doctor(f"--notify-file={path}", "--notify-test")
    assert (sent.exit_code, titles(hook)) == (0, ["Test message from afterpod"] * 2)
    hook.status = 403
    refused = doctor(f"--notify-file={path}", "--notify-test")
    assert refused.exit_code == 1
    assert "notify json for ml: cannot send a message: the destination answered HTTP 403" in (
        refused.output
    )
    mistaken = doctor(f"--notify-file={hook.url}")
    assert mistaken.exit_code == 2
    assert TOKEN not in sent.output + refused.output + mistaken.output


def test_apprise_is_imported_only_when_used():
    code = "import sys, afterpod.cli.daemons, afterpod.cli.doctor; exit('apprise' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], env=environment(), check=True)


def test_a_clock_that_was_ahead_at_the_start_stops_no_outcome(scene, monkeypatch):
    async def script(live):
        monkeypatch.undo()
        pod = scene.pod().start().exit(1)  # with no seal, so that it is waited for
        await live.until(lambda: live.records("outcome", uid=pod.uid))

    set_clock(monkeypatch, 3600)
    run_live(scene, script, late_lines=0.1)


def set_clock(monkeypatch, ahead):
    real = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: real() + ahead * times.SECOND)
    monkeypatch.setattr(time, "time", lambda: real() / times.SECOND + ahead)


def test_a_job_that_failed_during_a_restore_is_reported(scene, hook, tmp_path):
    scene.start = times.shifted(times.now(), -7200)
    failed_job(scene, "before")
    run_live(scene, lambda live: live.caught_up(), hook.url)
    restored = tmp_path / "restored"
    shutil.copytree(scene.root, restored, ignore=shutil.ignore_patterns(".afterpod"))

    async def script(live):
        for name, age in ("ancient", 86400), ("during", 3600):
            after.start = times.shifted(times.now(), -age)
            failed_job(after, name)
        await live.until(lambda: hook.messages)
        await live.caught_up()

    with Scene(restored) as after:
        run_live(after, script, hook.url)
    assert titles(hook) == ["job/during failed in ml: error"]
