"""`--notify`, against a loopback webhook."""

import email.utils
import json
import logging
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from dataclasses import replace

import apprise
import pytest
from click.testing import CliRunner
from prometheus_client import REGISTRY

from afterpod.archive.maintain import retention
from afterpod.cli.main import afterpod
from afterpod.outputs.notify import folding, refused, senders
from afterpod.outputs.notify.destinations import NotifySettings, destinations_of
from afterpod.outputs.notify.notices import trial_notice
from afterpod.outputs.notify.notify_output import NotifyOutput
from afterpod.records import Outcome
from afterpod.runtime import metrics, times
from afterpod.runtime.errors import UsageError
from afterpod.transport.kube_api import Api
from support.api_server import http_server, write_kubeconfig
from support.credentials import make_certificate
from support.notified import TOKEN, failed_job, mail_server, run_live, webhook
from support.product import environment, records
from support.scenes import Scene, training


@pytest.fixture
def hook(monkeypatch):
    monkeypatch.setattr(NotifyOutput, "retry_seconds", (0.05, 0.05))
    monkeypatch.setattr(refused, "FIRST_SECONDS", 0.0002)
    monkeypatch.setattr(apprise.URLBase, "throttle", lambda *_, **__: None)
    with webhook() as running:
        yield running


def titles(hook):
    return [message["title"].partition(" (blame: ")[0] for message in hook.messages]


def then_one_more(scene, hook, name="last", **options):
    """A script that ends when a last failure is reported, and so all before it."""

    async def script(live):
        await live.caught_up()
        failed_job(scene, name, f"RuntimeError: {name} words", **options)
        await live.until(lambda: any(name in title for title in titles(hook)))
        await live.caught_up()

    return script


def test_a_message_links_to_its_run_on_the_shared_page(scene, hook):
    run_live(scene, then_one_more(scene, hook), hook.url, notify={"page_url": "https://a.test/p/"})
    uid = records(scene.root, kind="outcome", workload="job/last")[0]["workload_uid"]
    link = hook.messages[0]["message"].splitlines()[-1]
    assert link == f"https://a.test/p/why?target=job/last&namespace=ml&run={uid}"


def test_a_message_says_whose_failure_it_was(scene, hook):
    async def script(live):
        failed_job(scene, error="RuntimeError: CUDA error: uncorrectable ECC error encountered")
        [message] = await live.until(lambda: hook.messages)
        assert message["title"] == "job/train failed in ml: error (blame: cluster, retryable)"
        assert "Blame: cluster; a retry could succeed" in message["message"].splitlines()

    run_live(scene, script, hook.url)


def test_a_job_chooses_among_the_destinations_of_its_namespace(scene, hook, caplog, monkeypatch):
    monkeypatch.setattr(metrics, "REPEAT_WARNING_SECONDS", 0)

    def failed(name, asked, **options):
        annotations = {"afterpod/notify": asked}
        scene.pod(name, annotations=annotations, **options).start().exit(len(name)).seal(0)

    async def script(live):
        failed("asks", "other, Vision")
        failed("silent", "")
        failed("elsewhere", "vision", namespace="web")
        failed("by-its-own-url", hook.url)
        await live.caught_up()
        job = scene.job("last", annotations={"afterpod/notify": "vision"})
        job.pod("last-0").start().exit(1).seal(0)
        job.report("Failed", 20, "BackoffLimitExceeded")
        await live.until(lambda: len(hook.messages) > 1)

    run_live(scene, script, f"vision@m*={hook.url}")
    assert titles(hook) == [f"{name} failed in ml: error" for name in ("pod/asks", "job/last")]
    unknown = re.findall(r"no destination (\S+)=URL", caplog.text)
    assert sorted(unknown) == [
        "other@ml",
        "vision@web",
    ]
    assert TOKEN not in str(records(scene.root))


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
        "Blame: workload; a retry will not help",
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


def with_a_summary(scene, hook, script, monkeypatch):
    """Run the script within a window, and then restart after it, until its summary has come."""
    monkeypatch.setattr(folding, "WINDOW_SECONDS", (600,))
    run_live(scene, script, hook.url)
    sent = len(hook.messages)
    monkeypatch.setattr(folding, "WINDOW_SECONDS", (0,))
    run_live(scene, lambda live: live.until(lambda: hook.messages[sent:]), hook.url)


def test_an_odd_record_stops_no_message(scene, hook, monkeypatch):
    async def script(live):
        scene.add(outcome(scene, started="2026-01-01T00:00:00"), outcome(scene, ended="soon"))
        scene.add(*(outcome(scene, uid="u", diagnosis={"signature": "s"}) for _ in range(3)))
        await then_one_more(scene, hook)(live)

    with_a_summary(scene, hook, script, monkeypatch)
    assert titles(hook)[-1] == "2 more workloads failed in the same way"


def test_a_summary_of_one_is_its_whole_message_and_redacted(scene, hook, monkeypatch):
    async def script(live):
        for name in "first", "second":
            pod = scene.pod(name).start().prints("ValueError: bad key hun", at=9, partial=True)
            pod.prints("ter2", at=9.1).exit(1).seal(2)
        await live.until(lambda: folded() > before)
        await live.caught_up()

    def folded():
        labels = {"destination": "notify json"}
        return REGISTRY.get_sample_value("afterpod_folded_notifications_total", labels) or 0

    before = folded()
    scene.writer.settings = replace(scene.writer.settings, redact=(re.compile("hunter2"),))
    monkeypatch.setattr(folding, "MAX_NEW_KINDS", 1)
    with_a_summary(scene, hook, script, monkeypatch)
    assert sorted(titles(hook)) == [f"pod/{n} failed in ml: error" for n in ("first", "second")]
    assert "ValueError: bad key [redacted]" in hook.messages[1]["message"]


def test_an_exception_in_apprise_is_a_failure_to_send_without_its_text(hook, monkeypatch):
    def fail(*_):
        raise RuntimeError(TOKEN)

    [destination] = destinations_of(NotifySettings((hook.url,)))
    monkeypatch.setattr(apprise.Apprise, "notify", fail)
    failure = destination.send(trial_notice(), set())
    assert failure.is_outage
    assert TOKEN not in destination.describe(failure)


def messages_for(arrivals):
    """Folds failures, given as a second and a signature, and counts what each message reports."""
    folds, sent = folding.Folds("notify json", lambda _: {}), []
    common = {"time": "", "started": "", "ended": "", "message": "", "pod_counts": {}}
    before = 0
    for now, signature in [*arrivals, (10**6, None)]:
        while (due := folds.next_due(before)) is not None and due <= now:
            before = due
            sent += [sum(fold.causes.values()) for fold in folds.take_due(due)]
        error = {"signature": signature}
        record = Outcome(namespace="ml", pod="a", cause="error", diagnosis=error, **common)
        sent += [1] if signature and folds.admit(record, None, now) else []
        before = now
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

    hook.status = 503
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
        f"webhook+ftp://127.0.0.1/{TOKEN}",
        f"webhook+https://127.0.0.1:port/{TOKEN}",
        f"webhook+https://127.0.0.1/{TOKEN} webhook+https://127.0.0.1/b",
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


def test_a_clock_that_was_ahead_at_the_start_stops_no_outcome(scene):
    async def script(live):
        clock.undo()
        pod = scene.pod().start().exit(1)  # with no seal, so that it is waited for
        await live.until(lambda: live.records("outcome", uid=pod.uid))

    with pytest.MonkeyPatch.context() as clock:
        set_clock(clock, 3600)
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


def test_a_failure_that_a_backup_holds_unsent_is_reported_after_a_restore(scene, hook, tmp_path):
    async def script(live):
        failed_job(scene)
        await live.until(lambda: len(hook.requests) > 1)

    hook.status = 503
    run_live(scene, script, hook.url)
    restored, hook.status = tmp_path / "restored", 200
    shutil.copytree(scene.root, restored, ignore=shutil.ignore_patterns(".afterpod"))
    with Scene(restored) as after:
        run_live(after, lambda live: live.until(lambda: hook.messages), hook.url)
    assert titles(hook) == ["job/train failed in ml: error"]


def test_a_clock_that_stays_ahead_of_the_clusters_mutes_nothing(scene, hook, tmp_path, monkeypatch):
    with http_server(lambda _: (200, {})) as server:
        monkeypatch.setattr(server.RequestHandlerClass, "date_time_string", lambda _: true_date)
        true_date = email.utils.formatdate(usegmt=True)
        set_clock(monkeypatch, 86400)
        api = Api(str(write_kubeconfig(tmp_path / "config", server.url)), None)
        api.get("/api", {}, 10)
    run_live(scene, then_one_more(scene, hook), hook.url, clock_lead=api.clock_lead)
    assert titles(hook) == ["job/last failed in ml: error"]


def test_a_fold_that_began_while_the_clock_was_ahead_holds_nothing_back(scene):
    folds, record = folding.Folds("notify json", lambda _: {}), outcome(scene)
    assert [folds.admit(record, None, now) for now in (86400, 10)] == [True, True]
    assert [folds.admit(record, None, now) for now in (86400, 86401)] == [True, False]
    assert folds.next_due(20) == 20
    assert [fold.causes for fold in folds.take_due(20)] == [{"error": 1}]


@pytest.mark.parametrize("restarts", [False, True])
def test_a_destination_that_began_while_the_clock_was_ahead_is_not_muted(scene, hook, restarts):
    async def script(live):
        await live.caught_up()
        clock.undo()
        if not restarts:
            await then_one_more(scene, hook)(live)

    with pytest.MonkeyPatch.context() as clock:
        set_clock(clock, 86400)
        run_live(scene, script, hook.url)
    run_live(scene, then_one_more(scene, hook, "again"), hook.url)


def given_up():
    return REGISTRY.get_sample_value("afterpod_drops_total", {"reason": "notify-refused"}) or 0


@pytest.mark.parametrize("status", [400, 403, 500])
def test_a_refused_message_blocks_no_other_and_is_given_up_aloud(scene, hook, status):
    async def script(live):
        failed_job(scene, "poison")
        failed_job(scene, "quoting", "KeyError: 'poison'")
        await live.until(lambda: "notify json, set aside" in metrics.problems)
        await then_one_more(scene, hook)(live)
        await live.until(lambda: given_up() == before + 1 and not metrics.problems)

    hook.refuses, before = lambda body: b"poison" in body and status, given_up()
    run_live(scene, script, hook.url)
    assert sorted(titles(hook)) == [f"job/{n} failed in ml: error" for n in ("last", "quoting")]


def test_nothing_is_given_up_while_every_message_is_refused_even_across_a_restart(scene, hook):
    async def refused_often(live):
        failed_job(scene)
        await live.until(lambda: len(hook.requests) > refused.MAX_STRIKES + 1)

    hook.status = 403
    run_live(scene, refused_often, hook.url)
    assert "bad shape" not in repr(scene.writer.positions(""))
    hook.status = 200
    run_live(scene, lambda live: live.until(lambda: hook.messages), hook.url)
    assert "ValueError: bad shape" in hook.messages[0]["message"]


@pytest.mark.parametrize("scheme", ["json", "webhook+http"])
def test_a_message_that_is_answered_too_late_blocks_no_other(scene, hook, monkeypatch, scheme):
    async def script(live):
        failed_job(scene, "slow")
        await live.until(lambda: metrics.problems)
        failed_job(scene, "later", "KeyError: 'lr'")
        await live.until(lambda: any(b"later" in request.body for request in hook.requests))

    answer = threading.Event()
    hook.refuses = lambda body: b"slow" in body and not answer.wait(60)
    monkeypatch.setattr(senders, "ANSWER_SECONDS", 0.3)
    run_live(scene, script, f"{scheme}://{hook.address}/")
    answer.set()
    assert sum(b"slow" in request.body for request in hook.requests) == 1


def test_a_dead_channel_or_recipient_neither_floods_nor_silences_the_others(scene, hook):
    async def script(live):
        failed_job(scene)
        await live.until(lambda: given_up() == before + 2)

    hook.refuses, before = lambda body: b'"gone"' in body and 404, given_up()
    with mail_server() as inbox:
        mail = inbox.url.replace("to=", "to=gone@example.com,")
        run_live(scene, script, f"mmost://{hook.address}/{TOKEN}?channel=gone,ours", mail)
    assert [message["channel"] for message in hook.messages] == ["ours"]
    assert [message["To"] for message in inbox.messages] == ["team@example.com"]


def test_a_webhook_gets_every_record_as_json_with_an_id_that_a_repeat_keeps(scene, hook):
    async def script(live):
        for n in range(3):
            failed_job(scene, f"sweep-{n}", "OSError: no redis://:hunter2@cache")
        await live.until(lambda: len(hook.requests) >= 2)
        hook.status = 200
        await live.until(lambda: len(hook.messages) == 3)

    hook.status = 503
    run_live(scene, script, f"webhook+http://ann:p%40ss@{hook.address}/hook?key=1")
    ids = [message.pop("id") for message in hook.messages]
    assert hook.messages == records(scene.root, kind="outcome")
    assert hook.messages[0]["diagnosis"]["line"] == "OSError: no redis://:[redacted]@cache"
    assert len(set(ids)) == 3
    for request in hook.requests[:2]:
        assert (request.path, request.fields) == ("/hook", {"key": "1"})
        assert json.loads(request.body)["id"] == request.headers["Idempotency-Key"] == ids[0]
        assert request.headers["Authorization"] == "Basic YW5uOnBAc3M="


def test_a_webhook_checks_the_certificate(tmp_path, monkeypatch):
    def failure():
        [destination] = destinations_of(NotifySettings((f"webhook+https://{hook.address}/",)))
        return destination.send(trial_notice(), set())

    make_certificate(tmp_path, "ca", None)
    make_certificate(tmp_path, "server", "ca")
    with webhook(tmp_path / "server.crt") as hook:
        assert failure().is_outage
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.crt"))
        assert failure() is None
    assert [message["kind"] for message in hook.messages] == ["test"]
