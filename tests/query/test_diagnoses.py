"""Which log a diagnosis is taken from, and which pod is blamed. The engine has its own tests."""

import json

import pytest

from afterpod.diagnosis import engine
from afterpod.query import listing
from afterpod.query.model import Scope, Target
from afterpod.query.service import QueryService
from afterpod.query.why import diagnoses
from afterpod.records import UNPROVEN
from support.notified import run_live
from support.product import records
from support.scenes import owner, replica
from support.writing import bytes_read

LOST = "RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer [10.0.0.9]:25993"
TIMEOUT = (
    "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:81] Timed out waiting 9000ms for recv"
)


def raises(pod, error, at, **origin):
    trace = "Traceback (most recent call last):", '  File "a.py", line 1, in main', "    f()", error
    return pod.prints(*trace, at=at, stream="stderr", **origin)


def line_of(answer):
    return answer.get("diagnosis", {}).get("line")


def ranks(scene, count=3):
    job = owner("PyTorchJob", "llm")
    return [
        scene.pod(f"llm-{n}", owned_by=job, labels=replica("worker", n)).start()
        for n in range(count)
    ]


def service(scene):
    scene.commit()
    return QueryService([scene.root], warn=pytest.fail)


def test_a_success_has_no_diagnosis_whatever_it_printed(scene):
    raises(scene.pod().start(), "KeyError: 'a'", 5).exit(0)
    assert "diagnosis" not in json.dumps(scene.why("train"))


def works(pod, *errors):
    for error in errors:
        pod.prints(f"ERROR {error}", *(f"step {n} done" for n in range(9)))
    return pod


def test_suspects_are_shown_as_guesses_and_reach_no_group(scene):
    job = scene.job()
    errors = ("disk is slow", "<b>cache</b> is cold", "shard 1 is late", "shard 2 is late")
    for name in ("train-a", "train-b"):
        raises(works(job.pod(name).start(), *errors), "KeyError: 'a'", 5).exit(1)
    answer = scene.why("job/train")
    suspects = answer.pop("suspects")
    assert [each["line"] for each in suspects] == [f"ERROR {errors[3]}", f"ERROR {errors[1]}"]
    assert suspects[0].keys() == answer["diagnosis"].keys()
    assert "is cold" not in json.dumps([answer["groups"], answer["pods"], answer["message"]])
    assert f"(guesses)\n  ERROR {errors[3]}" in scene.ask("why", "job/train").stdout
    page = scene.ask("why", "job/train", "-o", "html").stdout
    assert f'id="suspects">ERROR {errors[3]}\nERROR &lt;b&gt;cache' in page


@pytest.mark.parametrize(("exit_code", "count"), [(1, 1), (143, 0), (0, 0)])
def test_only_a_pod_that_failed_by_itself_has_suspects(scene, exit_code, count):
    works(scene.pod().start(), "cache is cold").exit(exit_code)
    answer = scene.why("train")
    assert (line_of(answer), len(answer.get("suspects", []))) == (None, count)


def test_a_retry_that_succeeds_leaves_the_error_on_the_failed_pod(scene):
    job = scene.job()
    raises(job.pod("train-a").start(), "KeyError: 'a'", 5).exit(1)
    job.pod("train-b", 20).start(21).exit(0, 30)
    job.report("Complete", 31)
    answer = scene.why("job/train")
    assert list(map(line_of, [answer, *answer["pods"]])) == [None, "KeyError: 'a'", None]


def test_a_crash_loop_is_diagnosed_by_its_latest_failed_run(scene):
    pod = scene.pod(restart_policy="OnFailure")
    for restart, error in enumerate(("KeyError: 'old'", "KeyError: 'new'")):
        pod.start(restart * 20 + 1, restart)
        raises(pod, error, restart * 20 + 5, restart=restart)
        pod.exit(1, restart * 20 + 6, is_final=False)
    diagnosis = scene.why("train")["diagnosis"]
    assert (diagnosis["line"], diagnosis["restart"]) == ("KeyError: 'new'", 1)


def test_each_failed_container_is_tried_in_turn(scene):
    pod = scene.pod(containers=["wait", "main"]).start()
    pod.prints(*["waiting"] * 2500, container="wait")
    raises(pod, "KeyError: 'a'", 2).exit(1)
    assert scene.why("train")["diagnosis"]["container"] == "main"


def test_a_reaction_to_a_deletion_is_no_diagnosis(scene):
    raises(scene.pod().start(), "RuntimeError: got signal 15", 11.2).delete(10)
    scene.pod("quiet").start().prints("ERROR cache miss", at=9).delete(10)
    assert (line_of(scene.why("train")), line_of(scene.why("quiet"))) == (None, None)


def test_deleting_a_whole_job_makes_no_victims(scene):
    for pod in ranks(scene):
        raises(pod, LOST, 10.3).delete(10)
    answer = scene.why("pytorchjob/llm")
    assert (answer["cause"], "diagnosis" in json.dumps(answer)) == ("deleted", False)


def test_a_stored_diagnosis_outlives_the_logs_and_still_names_the_culprit(scene):
    pods = ranks(scene)
    raises(pods[0], LOST, 6).exit(1, 7)
    raises(pods[1], LOST, 6).exit(1, 7)
    raises(pods[2], "KeyError: 'a'", 5).exit(1, 30)
    run_live(scene, lambda live: live.caught_up(), late_lines=0)
    assert len(records(scene.root, kind="diagnosis")) == 3
    before = scene.why("pytorchjob/llm")
    assert line_of(before) == "KeyError: 'a'"
    for path in scene.root.glob("ml/*.logs.jsonl"):
        path.unlink()
    after = scene.why("pytorchjob/llm")
    assert (after["first_failure"], after["diagnosis"]) == (pods[2].uid, before["diagnosis"])


def test_a_culprit_that_is_still_running_is_found(scene):
    pods = ranks(scene)
    raises(pods[0], "KeyError: 'a'", 5)
    for pod in pods[1:]:
        raises(pod, LOST, 6).exit(1, 7)
    answer = scene.why("pytorchjob/llm")
    assert (answer["first_failure"], line_of(answer)) == (pods[0].uid, "KeyError: 'a'")
    assert "KeyError" in scene.ask("why", "pytorchjob/llm", "-o", "html").stdout


def test_the_culprits_cause_becomes_the_workloads(scene):
    pods = ranks(scene)
    for pod in pods[:2]:
        raises(pod, LOST, 6).exit(1, 6)
    pods[2].exit(137, 7, "OOMKilled")
    answer = scene.why("pytorchjob/llm")
    assert (answer["cause"], answer["focus"], line_of(answer)) == ("oom-killed", pods[2].uid, None)


@pytest.mark.parametrize(("error", "blamed"), [(TIMEOUT, 2), (LOST, 0)])
def test_a_quiet_pod_is_blamed_for_a_timeout_but_not_for_a_closed_connection(scene, error, blamed):
    pods = ranks(scene)
    for pod in pods[:2]:
        raises(pod, error, 6).exit(1, 7)
    pods[2].delete(20)
    answer = scene.why("pytorchjob/llm")
    assert answer["first_failure"] == pods[blamed].uid
    assert ("probably" in answer["message"], line_of(answer)) == (
        (True, None) if blamed else (False, LOST)
    )


def test_only_the_end_of_an_endless_progress_bar_is_read(scene):
    def listed(name):
        [row] = service(scene).ls(Target(name), Scope())
        return row.diagnosis.line

    for name, pieces in (("short", 200), ("long", 800)):
        pod = scene.pod(name).start()
        for piece in range(pieces):
            pod.prints("\r 50%" + " " * 16000, at=2 + piece / 1000, partial=True, stream="stderr")
            scene.commit()
        raises(pod.prints("", at=4, stream="stderr"), "KeyError: 'a'", 5).exit(1)
        assert listed(name) == "KeyError: 'a'"
    assert bytes_read(lambda: listed("long")) < 1.2 * bytes_read(lambda: listed("short"))


def test_among_many_pods_a_long_aftermath_hides_no_error(scene):
    pods = ranks(scene, diagnoses.FEW_PODS + 2)
    for pod in pods:
        pod.prints(*(f"step {n}" for n in range(400)))
    for pod in pods[:-2]:
        raises(pod, LOST, 6).exit(1, 7)
    raises(pods[-2], "KeyError: 'a'", 5)
    for other_rank in range(100):
        raises(pods[-2], LOST, 6 + other_rank / 100)
    raises(pods[-1], "KeyError: 'b'", 5.5).prints(*["wandb: syncing"] * 900, at=6)
    for pod in pods[-2:]:
        pod.exit(1, 9)
    assert list(map(line_of, scene.why("pytorchjob/llm")["pods"][-2:])) == [
        "KeyError: 'a'",
        "KeyError: 'b'",
    ]


@pytest.mark.parametrize("passed", [300, 3000])
def test_a_summary_makes_the_search_go_on_for_one_pod_and_for_many(scene, passed):
    job, stated = scene.job(), "sum_test.go:9: got 3, want 4"
    for number in range(diagnoses.FEW_PODS + 1):
        pod = job.pod(f"train-{number}").start()
        pod.prints("--- FAIL: TestSum (0.00s)", f"    {stated}", at=2)
        pod.prints(*["--- PASS: TestOther (0.00s)"] * passed, "FAIL\tacme/sum\t0.1s", at=3).exit(1)
    assert set(map(line_of, scene.why("job/train")["pods"])) == {stated}


def test_pods_with_the_same_log_get_the_same_diagnosis(scene):
    job = scene.job()
    for number in range(diagnoses.FEW_PODS + 1):
        pod = job.pod(f"train-{number}").start()
        pod.prints("Exception in thread Thread-1:", at=2, stream="stderr")
        raises(pod, "KeyError: 'a'", 3).prints(*(f"step {n}" for n in range(250)), at=4)
        raises(pod, "_queue.Empty", 5).exit(1)
    assert set(map(line_of, scene.why("job/train")["pods"])) == {"KeyError: 'a'"}


def test_a_bug_in_judging_a_short_window_costs_only_that_pods_diagnosis(scene, monkeypatch):
    monkeypatch.setattr(diagnoses, "FEW_PODS", 0)
    monkeypatch.setattr(engine, "is_ordinary", lambda lines: [][0])
    raises(scene.pod().start().prints(*["step"] * 300), "KeyError: 'a'", 5).exit(1)
    scene.commit()
    warnings = []
    answer = QueryService([scene.root], warn=warnings.append).why(Target("train"), Scope()).answer
    assert (answer.cause, answer.diagnosis) == ("error", None)
    assert "train has no diagnosis" in warnings[0]


def test_a_bug_in_the_rules_costs_only_that_pods_diagnosis(scene, monkeypatch):
    def diagnose(lines, *status, real=engine.diagnose):
        return real(lines, *status) if len(lines) > 1 else [][0]

    job = scene.job()
    job.pod("train-a").start().prints("odd").exit(1)
    raises(job.pod("train-b").start(), "KeyError: 'a'", 5).exit(1)
    monkeypatch.setattr(engine, "diagnose", diagnose)
    scene.commit()
    warnings = []
    answer = (
        QueryService([scene.root], warn=warnings.append).why(Target("job/train"), Scope()).answer
    )
    assert [pod.diagnosis and pod.diagnosis.line for pod in answer.pods] == [None, "KeyError: 'a'"]
    assert "train-a has no diagnosis" in warnings[0]


def test_a_listing_says_when_it_stops_reading_logs(scene, monkeypatch):
    for n in range(3):
        raises(scene.pod(f"p-{n}", n).start(n + 1), "KeyError: 'a'", 5).exit(1)
    scene.commit()
    monkeypatch.setattr(listing, "MAX_PODS", 2)
    warnings = []
    rows = QueryService([scene.root], warn=warnings.append).ls(None, Scope())
    assert [row.diagnosis is not None for row in rows] == [False, True, True]
    assert ["--since" in warning for warning in warnings] == [True]


def test_an_excerpt_cannot_control_the_terminal(scene):
    raises(scene.pod().start(), "KeyError: '\x1b]0;title\x07\u202eabc'", 5).exit(1)
    for command in ("why train", "ls --failed -o wide", "why node/node-1"):
        text = scene.ask(*command.split()).stdout
        assert "KeyError" in text
        assert not {"\x1b", "\x07", "\u202e"} & set(text)


def test_a_doubt_that_a_seal_settled_is_no_warning(scene):
    scene.reader_started()
    scene.pod().start().prints("one").gap(UNPROVEN).seal(1).exit(1)
    scene.pod("lossy").start().gap("log-gone").exit(1)

    def gaps(name):
        answer = service(scene).why(Target(name), Scope()).answer
        return [(each.warning, each.routine) for each in answer.timeline if each.reason == "Gap"]

    assert (gaps("train"), gaps("lossy")) == ([(False, True)], [(True, False)])
