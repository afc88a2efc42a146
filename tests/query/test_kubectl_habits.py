"""The reading verbs take what kubectl users type."""

import json

import pytest
import yaml

from afterpod.history.objects import Selector
from afterpod.query.model import Scope, Target, WaitOptions
from afterpod.query.service import QueryService
from afterpod.render.yaml_text import as_yaml
from support.scenes import owner


@pytest.fixture
def failed(scene):
    job = scene.job()
    job.pod("train-a", containers=["main", "other"]).start().prints("one", "two").exit(1)
    scene.event(job.reference, "SuccessfulCreate", "Created pod: train-a", 0)
    job.report("FailureTarget", 11, "BackoffLimitExceeded")
    job.report("Failed", 12, "BackoffLimitExceeded")
    scene.pod("far", namespace="web").start()
    return scene


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("why job train", "why job/train"),
        ("why train", "why job/train"),
        ("logs train -n ml", "logs job/train"),
        ("events train -o json", "events job/train -o json"),
        ("why jobs.batch train -n=ml -o=json", "why job/train -o json"),
        ("logs pod train-a --all-containers=true --previous=false", "logs train-a"),
        ("logs job train --all-containers", "logs job/train"),
        ("ls -n ml -A -o json", "ls -o json"),
        ("logs --grep -i=false", "logs --grep=-i=false"),
    ],
)
def test_another_spelling_gives_the_same_answer(failed, typed, meant):
    status = int("--grep" in typed)
    first, second = (failed.ask(*each.split(), status=status) for each in (typed, meant))
    assert first.stdout == second.stdout
    assert first.stdout or status


@pytest.mark.parametrize("words", ["job/a job/b", "job a b", "train-a -c main --all-containers"])
def test_what_cannot_be_meant_is_refused(failed, words):
    assert "give " in failed.ask("logs", *words.split(), status=2).stderr


@pytest.mark.parametrize("command", ["why job/train", "ls", "logs train-a"])
def test_yaml_has_the_values_of_json(failed, command):
    as_json, text = (failed.ask(*command.split(), "-o", form).stdout for form in ("json", "yaml"))
    values = [as_json] if "why" in command else as_json.splitlines()
    assert list(yaml.safe_load_all(text)) == list(map(json.loads, values))
    assert not text.startswith("{")


def test_yaml_quotes_what_kubectl_would_not_take_for_a_string():
    assert (
        as_yaml('["y", "1e-3", "0o17", "32Mi", 5]')
        == "---\n- 'y'\n- '1e-3'\n- '0o17'\n- 32Mi\n- 5\n"
    )


def test_a_jobs_failure_is_in_the_timeline_only_where_it_adds_something(failed):
    assert "train reports" not in failed.ask("why", "job/train").stdout
    assert "FailureTarget" in failed.ask("why", "job/train", "--all").stdout
    job = failed.job("slow")
    job.pod("slow-a").start().delete(10)
    job.report("FailureTarget", 10, "DeadlineExceeded").report("Failed", 12, "DeadlineExceeded")
    text = failed.ask("why", "job/slow").stdout
    assert (text.count("slow reports Failed"), text.count("FailureTarget")) == (1, 0)


def test_a_bare_name_must_be_that_of_one_workload_and_of_no_pod(failed):
    failed.pod("train-0", owned_by=owner("PyTorchJob", "train")).start()
    assert "pytorchjob/train" in failed.ask("why", "train", status=1).stderr
    failed.pod("train", 50).start(51)
    assert failed.why("train")["target"] == "pod/train"


def test_purge_does_not_guess_what_a_bare_name_means(failed):
    failed.commit()
    service = QueryService([failed.root], warn=pytest.fail)
    assert service.to_purge("ml", Target("train", "job"), Selector()).pod_names == {"train-a"}
    assert service.to_purge("ml", Target("train"), Selector()).pod_names == set()


def test_wait_finds_a_bare_name_whose_job_comes_later(scene):
    scene.pod("other").start()
    scene.commit()
    service = QueryService([scene.root], warn=pytest.fail)
    updates = service.wait(Target("train"), Scope(), WaitOptions(timeout=60))
    assert next(updates).result is None
    job = scene.job()
    pod = job.pod("train-a").start()
    scene.commit()
    next(updates)
    pod.exit(1)
    job.report("Failed", 11)
    scene.commit()
    *_, last = updates
    assert (last.result.reason, last.result.report.answer.target) == ("ended", "job/train")
